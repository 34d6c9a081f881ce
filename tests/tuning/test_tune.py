import itertools
from functools import partial

import pytest

import popxl
from popxl import Split
from tests.tuning.pipelines import exhaustive, pipeline, weight

K = 1024


def rows(setting):
    return setting.get("rows", 1)


def layers(*sizes, **settings):
    return partial(pipeline, [K * size for size in sizes], **settings)


CASES = {
    "uneven layers": (layers(2, 16, 1, 1, 8, trains=False), {"split": Split(5, 3)}),
    "heavy head": (layers(4, 4, 4, 4, ends=(K, 9 * K), steps=5), {"split": Split(4, 3)}),
    "ends on IPUs of their own": (layers(8, 8, 4, 2, 1, offset=1, trains=False), {"split": Split(5, 3)}),
    "batch size against memory": (
        layers(24, 8, 24, ends=(0, 32 * K), trains=False),
        {"split": Split(3, 2), "rows": [256, 1024, 4096], "half": [False, True]},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_matches_exhaustive_search_in_a_share_of_the_trials(name):
    build, choices = CASES[name]
    result = popxl.tune(build, choices, rows, fit_proportions=False)
    assert result.fits and result.winner.rate >= 0.97 * max(exhaustive(build, choices, rows))
    assert len(result.trials) <= 0.4 * result.settings
    assert popxl.estimate(build(**result.best)).cycles == result.profile.cycles


ONE = layers(16, 16, trains=False)


def test_proportions_are_fitted_only_where_an_ipu_overflows():
    build = layers(96, 1, split=(1, 1), rows=2048, trains=False)
    assert [ipu.fits for ipu in popxl.estimate(build()).ipus] == [False, True]
    result = popxl.tune(build, {})
    assert result.fits and list(result.proportions) == [0] and "result.apply(" in str(result)
    applied = popxl.estimate(result.apply(build()))
    assert applied.fits and applied.cycles == result.profile.cycles
    assert not popxl.tune(build, {}, fit_proportions=False).fits


def test_if_nothing_fits_the_nearest_miss_is_named():
    result = popxl.tune(
        layers(400, 400, 400, 400, rows=16, trains=False), {"split": Split(4, 2), "rows": [64, 16]}
    )
    assert not result.fits and not result.profile.fits and result.best["split"] == (2, 2)
    assert str(result).startswith("Nothing that was tried fits. The nearest miss is split=(2, 2)")


def test_a_marginal_setting_wins_only_if_it_is_clearly_faster():
    def build(ballast):
        ir = popxl.Ir()
        with ir.main_graph:
            popxl.ops.host_store(
                popxl.d2h_stream((8,), popxl.float16), weight(int(ballast * capacity / 2))[:8]
            )
        return ir

    def tuned(gain, **options):
        speeds = {ballast: popxl.estimate(build(ballast)).seconds for ballast in (0.95, 0.5)}
        speeds[0.95] *= gain
        return popxl.tune(build, {"ballast": [0.95, 0.5]}, lambda s: speeds[s["ballast"]], **options)

    capacity = popxl.estimate(popxl.Ir()).chip.memory_bytes
    assert (close := tuned(1.005)).best == {"ballast": 0.5} and "passed over" in str(close)
    assert (clear := tuned(1.2)).best == {"ballast": 0.95} and "The best is marginal" in str(clear)
    assert tuned(1.2, allow_marginal=False).best == {"ballast": 0.5}


def test_failures_are_recorded_and_the_search_goes_on(capsys):
    def build(split, name):
        if name == "[bad]" or 0 in split:
            raise ValueError("no such model")
        return pipeline([K] * 4, split, ends=(0, 16 * K), trains=False)

    choices = {"split": Split(4, 2), "name": ["[bad]", "good"]}
    result = popxl.tune(build, choices)
    assert result.best == {"split": (3, 1), "name": "good"}
    assert result.trials[0].verdict == "failed" and isinstance(result.trials[0].error, ValueError)
    assert "[bad]" in str(result) and "raised ValueError: no such model" in str(result)
    assert str(popxl.tune(build, choices)) == str(result)
    assert capsys.readouterr() == ("", "")
    with pytest.raises(ValueError, match="no such model") as caught:
        popxl.tune(build, choices | {"name": ["[bad]"]})
    assert "Every one of the" in caught.value.__notes__[-1]


def test_a_search_that_is_cut_short_keeps_its_trials(monkeypatch, capsys):
    count = itertools.count()

    def build(rows):
        if next(count) == 1:
            raise KeyboardInterrupt
        return ONE((1, 1), rows)

    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    choices = {"rows": [1, 16, 256, 64]}
    result = popxl.tune(build, choices, rows)
    assert len(result.trials) == 1 and result.fits and "It was interrupted" in str(result)
    assert "Trial 2, best" in capsys.readouterr().err
    assert popxl.tune(build, choices, rows, max_trials=1).stopped == "max_trials"


def test_two_splits_are_both_searched():
    def build(first, second):
        return pipeline([K * n for n in (6, 1, 1, 1, 1, 1, 1, 6)], first + second, trains=False)

    halves = Split(4, 2, empty_ends=False)
    assert popxl.tune(build, {"first": halves, "second": halves}).best == {"first": (1, 3), "second": (3, 1)}


def test_a_split_lists_its_values():
    assert list(Split(2, 3)) == [(0, 1, 1), (0, 2, 0), (1, 1, 0)]
    for split in (Split(7, 3), Split(2, 4), Split(3, 4), Split(5, 1), Split(5, 4, empty_ends=False)):
        assert split.even in list(split) and split.size == len(set(split))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Split(1, 4), "4 IPUs need at least 2 layers"),
        (lambda: Split(4, 2, costs=[1]), "for each of 4 layers"),
        (lambda: popxl.tune(ONE, {"rows": []}), "'rows' has no values"),
        (lambda: popxl.tune(ONE, {"rows": 4}), "must be a list or a popxl.Split"),
        (lambda: popxl.tune(ONE, {}, 8), "samples must be a function"),
        (lambda: popxl.tune(ONE, {}, lambda s: None), "samples must return a number"),
        (lambda: popxl.tune(lambda: None, {}), "build must return an Ir, not NoneType"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
