"""Saving and loading profiles, and what changed between two."""

import json
import linecache
import re
from pathlib import Path

import pytest

import popxl
from popxl import Profile, cli, ops
from popxl._base.source import SourceLine
from popxl.report.ranges import LineRange, Ranges
from tests.model.programs import estimate, keep, load, weight
from tests.report.programs import MARKUP, pipelined, with_names
from tests.report.reading import Parsed

SAMPLE = Path(__file__).with_name("samples") / "profile-v1.json"  # from the first release that wrote one


def page_of(report, tmp_path):
    report.save_html(tmp_path / "page.html")
    return (tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_loaded_profile_is_the_saved_one(tmp_path):
    line = LineRange(SourceLine("a:b.py", 3), "exp", True, 1, 0, {-30: 2, 4: 5})
    saved = pipelined().with_ranges(Ranges((line,), 8.0, True))
    saved.save(tmp_path / "a.json")
    loaded = Profile.load(tmp_path / "a.json")
    assert loaded == saved and hash(loaded) == hash(saved) and loaded.ranges == saved.ranges
    assert str(loaded) == str(saved) and page_of(loaded, tmp_path) == page_of(saved, tmp_path)
    same = saved.compare(loaded)
    assert same.speedup == 1 and not (same.by_line or same.by_scope or same.memory_by_line or same.findings)
    assert 'the same time. The verdict stays "fits"' in str(same)


def within(old, new):
    if isinstance(old, dict):
        return all(within(value, new[key]) for key, value in old.items())
    return len(old) == len(new) and all(map(within, old, new)) if isinstance(old, list) else old == new


def test_the_first_releases_file_loads_whole_and_compares(tmp_path):
    old = Profile.load(SAMPLE)
    assert within(json.loads(SAMPLE.read_text()), old.to_dict())
    assert [ipu.verdict for ipu in old.ipus] == ["fits", "does not fit"] and old.ipus[1].overshoot_bytes > 0
    assert old.ipus[1].memory_by_role["unknown"] == old.ipus[1].peak_bytes - old.ipus[1].code_bytes
    assert "Unknown" in old.summary() and "float16[2048, 250000]" in page_of(old, tmp_path)
    old.save(tmp_path / "again.json")
    assert Profile.load(tmp_path / "again.json") == old
    comparison = old.compare(pipelined())
    assert set(comparison.ipus[0].memory_by_role) == {"code", "unknown"}  # not "weights" from nothing
    assert 'from "does not fit" to "fits"' in " ".join(str(comparison).split())
    assert "gone" in Parsed(page_of(comparison, tmp_path)).text


def changed(*path):
    *keys, last, value = path
    part = data = json.loads(SAMPLE.read_text())
    for key in keys:
        part = part[key]
    part.pop(last) if value is ... else part.__setitem__(last, value)
    return json.dumps(data)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("<!doctype html>", "not JSON"),
        ("[" * 10**5, "not JSON"),
        ('{"traceEvents": []}', "no valid format_version"),
        ("[]", "no valid format_version"),
        (changed("format_version", 2), "format 2.*upgrade popxl"),
        (changed("by_line", ...), "by_line is missing"),
        (changed("ipus", []), "numbered from 0"),
        (changed("ipus", 1, "peak_bytes", "9"), r"ipus\[1\].peak_bytes must be a whole number"),
        (changed("ipus", 1, "live_at_peak", 0, "role", MARKUP), "role must be one of"),
        (changed("seconds", float("nan")), "seconds must be a number"),
        (changed("chip", "tiles", 0), "tiles must be finite and positive"),
        (changed("timeline", 0, "ipu", 7), "less than 2"),
        (changed("ranges", {"lines": 3}), "ranges.lines must be a list"),
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_file_is_refused_with_the_cause(content, cause, tmp_path):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(ValueError, match=f"bad.json.*{cause}"):
        Profile.load(tmp_path / "bad.json")


def test_a_loaded_profile_quotes_no_file_and_ignores_later_keys(tmp_path):
    data = json.loads(changed("by_line", 0, "name", f"{__file__}:1")) | {"later": 1}
    (tmp_path / "a.json").write_text(json.dumps(data))
    loaded = Profile.load(tmp_path / "a.json")
    assert "Saving and loading" not in str(loaded) + page_of(loaded, tmp_path)


def profile_of_script(path, text, chip=None):
    path.write_text(text)
    linecache.checkcache(str(path))
    names = {"popxl": popxl, "ops": ops, "keep": keep, "load": load, "weight": weight}
    return estimate(lambda: exec(compile(text, str(path), "exec"), names), chip)


def test_lines_that_moved_are_still_compared_and_chips_compare_in_seconds(tmp_path):
    text = "x = load(64, 512)\nx = x @ weight(512, 512)\nwith popxl.name_scope('old'):\n  keep(ops.sum(x))\n"
    before = profile_of_script(tmp_path / "m.py", text)
    edited = "\n" + text.replace("with", "x = ops.softmax(x, 1)\nwith").replace("old", "new")
    comparison = before.compare(profile_of_script(tmp_path / "m.py", edited))
    assert [(c.name, c.before, c.code) for c in comparison.by_line] == [
        ("m.py:4", None, "x = ops.softmax(x, 1)")
    ]
    scopes = {c.name: (c.before is None, c.after is None) for c in comparison.by_scope}
    assert scopes == {"old": (False, True), "new": (True, False), "(none)": (False, False)}
    assert comparison.speedup == before.seconds / comparison.after.seconds < 1

    faster = before.compare(profile_of_script(tmp_path / "m.py", text, "bow"))
    (product,) = (change for change in faster.by_op if change.name == "matmul")
    assert product.before / product.after == pytest.approx(1.85 / 1.33)


def test_other_ipus_roles_and_findings_compare_and_names_stay_text(tmp_path):
    after = popxl.estimate(with_names(MARKUP), popxl.Chip(name=MARKUP))
    comparison = pipelined().compare(after, labels=(MARKUP, "b"))
    first, _, last = comparison.ipus
    weights = [profile.ipus[0].memory_by_role["weights"] for profile in (pipelined(), after)]
    assert first.memory_by_role["weights"].difference == weights[1] - weights[0] > 2048 * 200_000 * 2
    assert last.after is None and last.memory_by_role["weights"].difference < 0
    statuses = {(change.status, (change.after or change.before).topic) for change in comparison.findings}
    assert statuses >= {("new", "memory"), ("gone", "pipeline")}
    assert re.search(r"^ *(1-)?2 +\d+% -> none", str(comparison), re.M) and "[/b][red]" in str(comparison)
    page = Parsed(page_of(comparison, tmp_path))
    assert page.count("script") == page.count("img") == 0 and page.text.count(MARKUP) > 3
    assert [tag for tag, _ in Parsed(comparison._repr_html_()).tags] == ["p", "iframe"]

    empty = popxl.estimate(popxl.Ir())
    for odd in empty.compare(empty), empty.compare(after), after.compare(empty):
        assert "One run goes from" in str(odd) and "Memory by role" in page_of(odd, tmp_path)
    with pytest.raises(TypeError, match=r"Profile\.load"):
        after.compare("a.json")


def test_the_diff_command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipelined().save("b.json")
    cli.main(["diff", str(SAMPLE), "b.json", "-o", "d.html"])
    out = capsys.readouterr().out
    assert (
        "Time by line" in out
        and "3 IPUs" in out
        and "b.json" in Parsed(Path("d.html").read_text("utf-8")).text
    )
    for arguments, cause in [
        (["none.json", "b.json"], "cannot read 'none.json'"),
        (["b.json", "d.html"], "'d.html' is not a profile"),
        (["b.json", "b.json", "-o", "b.json"], "would overwrite"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            cli.main(["diff", *arguments])
    assert Profile.load("b.json") == pipelined()
