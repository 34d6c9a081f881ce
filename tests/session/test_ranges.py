"""`Session(ranges=True)`: its counts against NumPy's, the loss scale that it suggests, and its report."""

import json

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.report.programs import MARKUP


def measured(build, replicas=1, **options):
    ir = popxl.Ir(replication=replicas)
    for name, value in options.items():
        setattr(ir.options, name, value)
    with ir.main_graph, popxl.in_sequence():
        result = build()
        stream = popxl.d2h_stream(result.shape, result.dtype)
        ops.host_store(stream, result)
    with popxl.Session(ir, ranges=True) as session:
        session.run()
        return session, session.run()[stream]


def counts_of(line):
    return line.zeros, line.underflows, line.subnormals, line.near_max, line.overflows, line.non_finite


def expected_counts(exact):
    with np.errstate(over="ignore"):
        size, rounded = np.abs(exact), np.abs(exact.astype(np.float16))
    masks = (
        size == 0,
        (size > 0) & (rounded == 0),
        (rounded > 0) & (rounded < 2.0**-14),
        (size >= 2.0**15) & np.isfinite(rounded),
        np.isfinite(size) & np.isinf(rounded),
        ~np.isfinite(size),
    )
    return tuple(int(mask.sum()) for mask in masks)


def test_values_at_each_limit_are_counted_as_they_round():
    limits = np.float32([0, 2.0**-25, 2.0**-14 - 2.0**-25, 2.0**15, 65504, 65520])
    values = np.concatenate(
        [limits, -np.nextafter(limits, np.float32(0)), np.nextafter(limits, np.float32(1e9))]
    )
    values = np.float32([*values, np.inf, np.nan])
    session, _ = measured(lambda: ops.cast(popxl.variable(values), popxl.float16))
    (line,) = session.ranges.lines
    assert counts_of(line) == expected_counts(values) and line.elements == values.size


@pytest.mark.parametrize("size", [1000, 300_001])
def test_each_line_counts_its_values_before_they_are_rounded(size):
    random = np.random.default_rng(0)
    a, b = (np.float16(2 ** random.uniform(-18, 10, size) * random.integers(-1, 2, size)) for _ in "ab")

    def build():
        x, y = popxl.variable(a), popxl.variable(b)
        small = x * 0.5
        product = x * y
        return ops.concat([small, product])

    session, result = measured(build, replicas=2)
    worst, other = session.ranges.lines
    exact = np.float32(a) * np.float32(b)
    assert counts_of(worst) == expected_counts(np.stack([exact] * 2)) and min(counts_of(worst)[:5]) > 0
    assert (worst.source.file, worst.source.line) == (__file__, other.source.line + 1)
    assert worst.histogram[-30] == 2 * np.sum(np.frexp(exact)[1] == -29)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(result[1, size:], a * b)
    assert str(session.ranges).splitlines()[1].split()[:2] == [worst.source.short, "mul"]


def test_an_update_in_place_happens_once_and_each_trip_counts():
    def build():
        w = popxl.variable(np.float16([1, 10]))
        (y,) = ops.repeat(popxl.gir().create_graph(lambda x: ops.scaled_add_(x, x, a=2.0), w), 3, w)
        return ops.concat([y, ops.scaled_add_(w, w, a=2.0)])

    session, result = measured(build)
    assert result.tolist() == [81, 810, 9, 90]
    assert sorted(line.elements for line in session.ranges.lines) == [2, 6]


def test_measuring_sets_off_no_trap_and_sees_through_saturation():
    def build():
        return popxl.variable(np.float16([1e-4, 300])) * popxl.variable(np.float16([1e-4, 200]))

    assert counts_of(measured(build, enableFloatingPointChecks=True)[0].ranges.lines[0]) == (0, 1, 0, 1, 0, 0)
    session, result = measured(lambda: build() * 2.0, engineOptions={"debug.nanOverflowMode": "false"})
    assert result[1] == 65504 and session.ranges.lines[0].overflows == 1


def test_half_partials_that_overflow_on_the_way_are_counted():
    row = np.repeat(np.float16([200, -200]), 2048)[None]

    def build():
        return popxl.variable(np.tile(row, (64, 1))) @ popxl.variable(np.full((4096, 64), 30, np.float16))

    session, result = measured(build, partialsTypeMatMuls="half")
    assert session.ranges.lines[0].overflows == np.sum(~np.isfinite(result)) > 0


def gradient(seed, factor=None):
    def loss(w):
        total = ops.sum(ops.tanh(w * 2.0**-10) * 2.0**-16)  # the slope of tanh is near 1, but is no gradient
        return total if factor is None else total * factor

    w = popxl.variable(np.ones(8, np.float16))
    forward = popxl.gir().create_graph(loss, w)
    info = popxl.transforms.autodiff(forward)
    site = ops.call_with_info(forward, w)
    return ops.call(info.graph, popxl.constant(seed, popxl.float16), inputs_dict=info.inputs_dict(site))[0]


@pytest.mark.parametrize(("seed", "factor", "scale"), [(1, None, 1), (2, None, 2), (1, 2.0, 2)])
def test_the_suggested_loss_scale_saves_the_gradients(seed, factor, scale):
    session, lost = measured(lambda: gradient(seed, factor))
    ranges = session.ranges
    assert not lost.any() and ranges.lines[0].is_gradient and ranges.lines[0].underflows == 8
    assert ranges.loss_scale == scale and f"{ranges.suggested_loss_scale:g} would suit" in str(ranges)
    session, kept = measured(lambda: gradient(ranges.suggested_loss_scale))
    assert np.float32(kept) / ranges.suggested_loss_scale == pytest.approx(2.0**-26, rel=1e-2)


def test_a_float32_loss_scale_need_not_fit_float16():
    def build(seed):
        w = popxl.variable(np.ones(4, np.float16))
        forward = popxl.gir().create_graph(lambda w: ops.sum(ops.cast(w, popxl.float32)) * 2.0**-50, w)
        return ops.call(popxl.transforms.autodiff(forward).graph, popxl.constant(seed))[0]

    session, lost = measured(lambda: build(1.0))
    assert not lost.any() and session.ranges.suggested_loss_scale == 2.0**63
    assert measured(lambda: build(2.0**63))[1].tolist() == [2.0**13] * 4


def test_an_overflow_lowers_the_suggestion():
    def build():
        w = popxl.variable(np.ones(4, np.float16))
        forward = popxl.gir().create_graph(lambda w: w * 1024.0, w)
        return ops.call(popxl.transforms.autodiff(forward).graph, w * 256.0)[0]

    ranges = measured(build)[0].ranges
    assert (ranges.lines[0].overflows, ranges.loss_scale, ranges.loss_scale_factor) == (4, None, 2.0**-5)


def test_the_profile_holds_the_ranges_and_names_stay_text(tmp_path):
    def build():
        scope = {"x": popxl.variable(np.float16([1e-4, 1]))}
        return eval(compile("x * 1e-4", MARKUP.replace("/", ""), "eval"), scope)

    session, _ = measured(build)
    figures = json.loads(json.dumps(session.profile().to_dict()))
    assert figures.pop("ranges")["lines"][0]["histogram"] == [[-27, 1], [-14, 1]]
    assert figures == json.loads(json.dumps(popxl.estimate(session.ir).to_dict()))
    session.profile().save_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<img" not in page and "&lt;img" in page and "<title>2^-27: 1</title>" in page


def test_ranges_must_be_asked_for():
    ir = measured(lambda: popxl.variable(1.0) + 1)[0].ir
    assert str(popxl.Session(ir, ranges=True).ranges) == "No float16 values have been computed."
    with pytest.raises(ValueError, match=r"Session\(ir, ranges=True\)"):
        _ = popxl.Session(ir).ranges
    with pytest.raises(TypeError, match="ranges must be True or False"):
        popxl.Session(ir, ranges="layers.*")
