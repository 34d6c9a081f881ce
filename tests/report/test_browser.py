"""The report in Chromium. It is one test, since starting a browser costs more than all of its checks."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import popxl
from examples import tune_llama
from tests.examples.test_tune_llama import TINY
from tests.report.programs import MARKUP, SLOW_IPU, pipelined, with_names

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)

# The class of what is uppermost at each pixel along a lane's row of stages.
SEEN_ALONG = """bubble => {
    bubble.scrollIntoView({block: "center"});
    const box = bubble.getBoundingClientRect();
    const at = x => document.elementFromPoint(box.left + x + 0.5, box.top + 2).getAttribute("class");
    return Array.from({length: box.width}, (_, x) => at(x));
}"""


def lane(page, ipu):
    return page.locator("#timeline .bubble").nth(ipu)


def point(page, ipu, part):
    box = lane(page, ipu).bounding_box()
    return box["x"] + part * box["width"], box["y"] + 5


def share_of(page, ipu, class_name):
    seen = lane(page, ipu).evaluate(SEEN_ALONG)
    return seen.count(class_name) / len(seen)


def check_stages_and_bubbles(page, profile):
    for ipu in profile.ipus:
        stage = sum(
            span.cycles for span in profile.timeline if span.ipu == ipu.index and span.call is not None
        )
        seen = lane(page, ipu.index).evaluate(SEEN_ALONG)
        assert seen.count("bubble") / len(seen) == pytest.approx(ipu.idle_cycles / profile.cycles, abs=0.02)
        assert seen.count(f"s{ipu.index}") / len(seen) == pytest.approx(stage / profile.cycles, abs=0.02)
    page.mouse.move(*point(page, SLOW_IPU, 0.1))
    assert page.inner_text("#tip").startswith("Idle")


def check_zoom(page, profile):
    call = [span for span in profile.timeline if span.ipu == SLOW_IPU and span.call == 3]
    page.mouse.move(*point(page, SLOW_IPU, call[0].start / profile.cycles))
    page.mouse.down()
    page.mouse.move(*point(page, SLOW_IPU, (call[-1].start + call[-1].cycles) / profile.cycles))
    page.mouse.up()
    assert share_of(page, SLOW_IPU, f"s{SLOW_IPU}") > 0.97
    page.mouse.move(*point(page, SLOW_IPU, 0.4))
    assert "stage(2), call 3" in page.inner_text("#tip") and "x = x @ w" in page.inner_text("#tip")
    page.get_by_label("By call").check()
    assert share_of(page, SLOW_IPU, "s3") > 0.97
    page.locator("#timeline").press("0")
    assert share_of(page, SLOW_IPU, "s3") == pytest.approx(
        sum(s.cycles for s in call) / profile.cycles, abs=0.01
    )


def check_memory(page, ipu):
    page.get_by_label("To capacity").check()
    chart = page.locator("#memory .lane").nth(ipu.index)
    ground, limit, peak = (
        chart.locator(part).evaluate("shape => { const {y, height} = shape.getBBox(); return [y, height]; }")
        for part in (".ground", ".limit", ".passing" if ipu.fits else ".over")
    )
    ratio = (sum(ground) - peak[0]) / (sum(ground) - limit[0])
    assert ratio == pytest.approx(ipu.peak_bytes / ipu.capacity_bytes, rel=0.01)


def check_tables(page):
    assert "w2" in page.inner_text("#live") and "w0" not in page.inner_text("#live")
    page.get_by_label("IPU 0").check()
    assert "w0" in page.inner_text("#live") and "w2" not in page.inner_text("#live")
    assert "x = x @ w" in page.inner_text("#costs")
    page.get_by_label("Op", exact=True).check()
    assert "matmul" in page.inner_text("#costs") and "x = x @ w" not in page.inner_text("#costs")


def check_comparison(page, comparison):
    """Both sides' bars are on one scale, an IPU that is gone has only one, and a narrow window holds it all."""
    for section, figure in ("#roles", lambda p: p.ipus[0].peak_bytes), ("#ipus", lambda p: p.seconds):
        bars = page.locator(f"{section} .pair").first.locator(".bar")
        before, after = bars.evaluate_all(
            "bars => bars.map(b => [...b.children].reduce((sum, i) => sum + i.getBoundingClientRect().width, 0))"
        )
        expected = figure(comparison.before) / figure(comparison.after)
        assert before / after == pytest.approx(expected, rel=0.03)
        assert page.locator(f"{section} .pair").last.locator(".bar").count() == 1
    assert page.inner_text("#verdicts b").split() == ["Fits", "Does", "not", "fit"]
    assert MARKUP in page.inner_text("body") and page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="there is no chromium on PATH")
def test_the_report_in_a_browser(tmp_path, monkeypatch):
    assert CHROMIUM, "CI needs chromium on PATH"
    monkeypatch.delenv("LD_PRELOAD", raising=False)  # Chromium hangs with a sanitizer's runtime loaded
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page, faults, requests = browser.new_page(offline=True), [], []
        for event in "pageerror", "console", "dialog":
            page.on(event, lambda fault: faults.append(fault))
        page.on("request", lambda request: requests.append(request.url))

        def show(profile, name):
            profile.save_html(tmp_path / name)
            page.goto((tmp_path / name).as_uri())

        show(pipelined(), "pipeline.html")
        check_stages_and_bubbles(page, pipelined())
        check_zoom(page, pipelined())
        check_memory(page, pipelined().ipus[1])
        check_tables(page)

        show(pipelined(10**9), "long.html")
        assert share_of(page, 0, "bubble") > 0.3 and 0.1 < share_of(page, 0, "stripes") < 0.2
        page.get_by_label("True scale").check()
        assert share_of(page, 0, "bubble") == 0

        too_large = popxl.estimate(with_names(MARKUP))
        show(too_large, "names.html")
        check_memory(page, too_large.ipus[0])
        lane(page, 0).scroll_into_view_if_needed()
        page.mouse.move(*point(page, 0, 0.5))
        assert MARKUP in page.inner_text("#tip") and MARKUP in page.inner_text("#stage-keys")
        assert page.locator("img").count() == 0
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400

        comparison = pipelined().compare(too_large)
        show(comparison, "comparison.html")
        check_comparison(page, comparison)

        tune_llama.main(TINY, tmp_path)
        for name, text in (
            ("llama.html", "Llama, tuned"),
            ("llama_comparison.html", "Two estimates of one run"),
        ):
            page.goto((tmp_path / name).as_uri())
            assert text in page.inner_text("body")

        show(popxl.estimate(popxl.Ir()), "empty.html")
        page.goto("about:blank")
        page.set_content(pipelined()._repr_html_())
        page.frame_locator("iframe").locator("#timeline .s2").wait_for()
        browser.close()
    assert faults == []
    assert sorted(requests) == sorted(path.as_uri() for path in tmp_path.iterdir())
