"""The summary, the page, the trace and the notebook views, without a browser."""

import dataclasses
import io
import itertools
import json
import re
from collections import defaultdict

import pytest
from rich.console import Console

import popxl
from popxl import ops
from popxl.model import Span
from popxl.model.results import format_bytes
from popxl.report import wording
from popxl.report.lanes import shortened_stretches
from tests.model.programs import estimate, keep, load, program, weight
from tests.report.programs import MARKUP, SLOW_IPU, pipelined, with_names
from tests.report.reading import Parsed


def page_of(profile, tmp_path, **options):
    profile.save_html(tmp_path / "report.html", **options)
    return Parsed((tmp_path / "report.html").read_text(encoding="utf-8"))


def events_of(profile, tmp_path):
    profile.save_trace(tmp_path / "trace.json")
    return json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]


def test_the_summary_gives_the_three_answers(capsys):
    profile = pipelined()
    summary = profile.summary()
    words = " ".join(summary.split())
    assert f"({profile.cycles:,} cycles) on 3 IPUs (gc200). It fits" in words
    assert f"IPU {SLOW_IPU} is the bottleneck" in words
    assert re.search(
        rf"^report/programs.py:\d+ +{profile.by_line[0].cycles:,} +\d+%  x = x @ w$", summary, re.M
    )
    for ipu in profile.ipus:
        row = (
            rf"^ +{ipu.index} +{ipu.compute_cycles / profile.cycles:.0%} .* {ipu.peak_bytes / 2**20:.1f} MiB"
        )
        assert re.search(row, summary, re.M)
    assert summary.isascii() and str(profile) == summary and capsys.readouterr().out == ""


def test_the_page_holds_every_part_and_refers_to_nothing_outside(tmp_path):
    page = page_of(pipelined(), tmp_path / "new" / "folder")
    for expected in ("is the bottleneck", "Capacity, 897.0 MiB", "w2", "float16[2048, 2048]", "x = x @ w"):
        assert expected in page.text
    assert not [tag for tag, attributes in page.tags if attributes.keys() & {"src", "href"}]
    assert not re.search(
        r"https?:|@import", (tmp_path / "new/folder/report.html").read_text(encoding="utf-8")
    )


@pytest.mark.parametrize(
    ("fullness", "verdict", "said", "style"),
    [
        (0.7, "fits", "It fits: the fullest tile", "good"),
        (0.99, "marginal", "It is marginal: the fullest tile", "marginal"),
        (1.01, "marginal", "It is marginal: IPU 0 is over by", "marginal"),
        (1.5, "does not fit", "It does not fit: IPU 0 is over by", "bad"),
    ],
)
def test_the_verdict_is_marginal_on_both_sides_of_the_limit(fullness, verdict, said, style, tmp_path):
    ir = program(lambda: [ops.exp_(weight(8)) for _ in range(40)])  # what fills a tile is not certain
    needed = popxl.estimate(ir).ipus[0].max_tile_bytes
    profile = popxl.estimate(ir, popxl.Chip(tile_bytes=int(needed / fullness)))
    assert profile.verdict == profile.ipus[0].verdict == profile.to_dict()["verdict"] == verdict
    assert profile.fits == (fullness < 1) and said in wording.headline(profile)
    assert ("b", {"class": style}) in page_of(profile, tmp_path).tags


def test_a_certain_overflow_is_never_marginal():
    assert estimate(lambda: ops.exp_(weight(1472 * 624 // 4 + 1, 2048))).verdict == "does not fit"


def test_ipus_that_overflow_share_a_finding_and_each_has_one_figure(tmp_path):
    def build():
        for ipu in (0, 1, 2, 3, 5):
            with popxl.ipu(ipu):
                ops.exp_(weight(250_000 + 10_000 * (ipu == 1) - ipu, 2048))

    profile = estimate(build)
    (finding,) = (finding for finding in profile.findings if finding.topic == "memory")
    assert (finding.ipu, finding.ipus) == (
        1,
        (0, 1, 2, 3, 5),
    ) and "IPUs 0, 2-3, 5 are over too" in finding.message
    worst = profile.ipus[1]
    assert (
        worst.overshoot_bytes == (worst.max_tile_bytes - 624 * 1024) * 1472
        and not profile.ipus[4].overshoot_bytes
    )
    with pytest.raises(popxl.OutOfMemoryError) as caught:
        popxl.Session(program(build), "ipu_model")
    for text in profile.summary(), page_of(profile, tmp_path).text, str(caught.value):
        figures = re.findall(r"IPU 1 is (?:over|out of memory) by (\S+ \w+)", " ".join(text.split()))
        assert set(figures) == {format_bytes(worst.overshoot_bytes)}


def test_shares_of_time_are_all_of_the_ipus_time():
    shares = re.findall(r"(\d+)%", re.search(r"By op: .*", pipelined().summary())[0])
    assert sum(map(int, shares)) == pytest.approx(100, abs=4)


def test_the_summary_and_the_page_give_memory_by_role(tmp_path):
    weights = format_bytes(pipelined().ipus[2].memory_by_role["weights"])
    assert re.search(rf"IPU +Weights +Temporaries +Code\n(.*\n)* *(\d-)?2 +{weights}", pipelined().summary())
    assert re.search(rf"Memory by role.*Weights.*IPU 2.*{weights}", page_of(pipelined(), tmp_path).text, re.S)


def test_like_tensors_share_a_row(tmp_path):
    profile = estimate(lambda: [ops.exp_(weight(1024, 1024, name="w")) for _ in range(30)])
    assert re.search(r"w and 29 more.*?60\.0 MiB", page_of(profile, tmp_path).text, re.S)


def test_the_trace_has_each_ipus_time_and_memory(tmp_path):
    profile = pipelined()
    events = events_of(profile, tmp_path)
    ipus = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    names = {e["tid"]: (ipus[e["pid"]], e["args"]["name"]) for e in events if e["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[names[event["tid"]]].append(event)
    for track in tracks.values():
        for first, second in itertools.pairwise(track):
            assert round(first["ts"] * 1e3) + round(first["dur"] * 1e3) <= round(second["ts"] * 1e3)
    for ipu, pid in zip(profile.ipus, ipus, strict=True):
        busy = sum(event["dur"] for event in tracks[f"IPU {ipu.index}", "Compute tiles"])
        assert busy == pytest.approx((profile.cycles - ipu.idle_cycles) / 1330, rel=1e-4)
        calls = [e["args"]["call"] for e in tracks[f"IPU {ipu.index}", "Stages"] if "call" in e["args"]]
        assert calls == list(range(8 - ipu.index))
        assert max(e["args"]["bytes"] for e in events if e["ph"] == "C" and e["pid"] == pid) == ipu.peak_bytes


def test_io_tiles_get_their_own_track_and_column(tmp_path):
    def build():
        with popxl.io_tiles():
            x = load(64, 64)
        keep(ops.io_tile_copy(x))

    profile = estimate(build, numIOTiles=32, replicas=2)
    events = events_of(profile, tmp_path)
    (track,) = (e["tid"] for e in events if e["args"].get("name") == "IO tiles")
    assert {e["tid"] for e in events if e["name"] == "host_load"} == {track}
    assert (
        "IO busy" in profile.summary() and "2 replicas of 1 IPU (gc200) with 32 IO tiles" in profile.summary()
    )
    assert "IO tiles busy" in page_of(profile, tmp_path).text


def test_names_stay_text(tmp_path):
    ir = with_names(MARKUP)
    profile = popxl.estimate(ir, popxl.Chip(name=MARKUP))
    printed = io.StringIO()
    Console(file=printed, width=1000).print(profile)
    assert printed.getvalue().count(MARKUP) >= 3 and "does not fit" in printed.getvalue()
    assert any(MARKUP in event["name"] for event in events_of(profile, tmp_path))

    page = page_of(profile, tmp_path, title=MARKUP)
    assert page.count("script") == 2 and page.text.count(MARKUP) > 5
    assert MARKUP in json.loads(page.scripts[0])["stages"]
    notebook = Parsed(profile._repr_html_())
    assert [tag for tag, _ in notebook.tags] == ["p", "iframe"]
    graphs = ir, *ir.graphs
    for view in page, Parsed(notebook.tags[1][1]["srcdoc"]), *(Parsed(g._repr_html_()) for g in graphs):
        assert view.count("img") == 0 and MARKUP in view.text


@pytest.mark.parametrize(
    ("name", "shown"),
    [("a\x1b[2Jb\rc", r"a\x1b[2Jb\rc"), ("重み\udc80", r"重み\udc80"), ("n" * 10**5, "nnn...")],
    ids=len,
)
def test_odd_names_are_spelt_out_or_cut(name, shown, tmp_path):
    ir = with_names(name)
    profile = popxl.estimate(ir)
    for text in profile.summary(), page_of(profile, tmp_path).text, Parsed(ir._repr_html_()).text:
        assert shown in re.sub(r"\s", "", text) and len(text.encode()) < 30_000 and "\x1b" not in text


def test_an_empty_program_has_a_report(tmp_path):
    profile = popxl.estimate(popxl.Ir())
    assert "0 cycles" in profile.summary() and "Empty program" in page_of(profile, tmp_path).text
    assert not [event for event in events_of(profile, tmp_path) if event["ph"] == "X"]


def test_a_long_loop_makes_a_small_report(tmp_path):
    assert "999,999,968 more iterations" in page_of(pipelined(10**9), tmp_path).scripts[0]
    assert (tmp_path / "report.html").stat().st_size < 100_000


def test_many_lines_make_a_small_report(tmp_path):
    code = compile("x = ops.exp(x)\n" * 6000 + "keep(x)", "long.py", "exec")
    ir = program(lambda: exec(code, {"x": load(8), "ops": ops, "keep": keep}))
    profile = popxl.estimate(ir)
    assert f"{len(profile.by_line) - 20:,} more" in page_of(profile, tmp_path).text
    assert (tmp_path / "report.html").stat().st_size < 250_000 and len(profile.summary()) < 2000
    assert "more ops" in ir.main_graph._repr_html_() and len(ir.main_graph._repr_html_()) < 100_000


def test_a_graph_in_a_notebook_has_a_row_per_op(ir):
    with popxl.ipu(1):
        ops.relu(weight(2, 3, name="w"))
    for view in Parsed(ir.main_graph._repr_html_()), Parsed(ir._repr_html_()):
        assert view.count("tr") == 3
        assert re.search(r"%w: float16\[2, 3\]variable.*relu\(%w\)IPU 1test_outputs.py:\d+", view.text)


def test_a_notebook_does_not_typeset_the_dollar_signs_of_constants(ir):
    popxl.constant([1.0] * 8, name="a") + popxl.constant([2.0] * 8, name="b")
    view = Parsed(ir.main_graph._repr_html_())
    assert "add($a, $b)" in view.text
    assert {"tex2jax_ignore", "mathjax_ignore"} <= set(view.tags[0][1]["class"].split())


def test_only_stretches_with_nothing_but_folded_loops_are_shortened():
    def span(ipu, start, end, iterations=0):
        return Span(ipu, "compute", "compute", start, end - start, "", "", "", iterations=iterations)

    spans = [span(0, 0, 100), span(0, 100, 9000, 7), span(1, 0, 200), span(1, 9000, 9200)]
    assert shortened_stretches(spans, 9200) == [(200, 9000, 60)]
    assert shortened_stretches([span(0, 0, 100), span(0, 100, 110, 7)], 110) == []
    assert shortened_stretches([span(0, 0, 100, 7)], 100) == []


def test_files_and_graphs_keep_what_tells_them_apart():
    share = pipelined().by_line[0]
    sources = ["/a/x/model.py:1", "/a/y/model.py:2", "/a/x/train.py:3", "<stdin>:4"]
    graphs = ["A.build_subgraph(0)", "B.build_subgraph(1)", "A.loss_subgraph(2)", "main"]
    by_line, by_graph = ([dataclasses.replace(share, name=n) for n in names] for names in (sources, graphs))
    names = wording.ShortNames(dataclasses.replace(pipelined(), by_line=by_line, by_graph=by_graph))
    assert list(map(names.source, sources)) == ["x/model.py:1", "y/model.py:2", "train.py:3", "<stdin>:4"]
    assert list(map(names.graph, graphs)) == ["build(0)", "build(1)", "loss", "main"]


def test_figures_are_not_rounded_into_something_else():
    shares = [wording.percent(part, 1000) for part in (0, 1, 500, 999, 1000, 1001, 1500)]
    assert shares == ["0%", "<1%", "50%", ">99%", "100%", ">100%", "150%"]
    times = [wording.duration(seconds) for seconds in (4e-8, 999.7e-6, 0.01234, 5000)]
    assert times == ["40 ns", "1 ms", "12.3 ms", "5,000 s"]
