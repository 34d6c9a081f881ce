import numpy as np
import pytest

import popxl
from popxl.importers.onnx import UnsupportedModelError, load_model
from tests.building import kinds
from tests.importers.onnx.running import check_against_onnxruntime, normal, parse, run

X, W = normal(2, 3), normal(3, 3) / 3


def test_a_branch_on_a_shape_is_chosen_at_import():
    proto = parse(
        """g (float[N, 3] x) => (float[?, 3] y) {
            size = Size(x)  is_six = Equal(size, six)
            y = If(is_six) <
                then_branch = t () => (float[?, 3] a) { a = MatMul(x, w) },
                else_branch = e () => (float[?, 3] b) { b = local.Mystery(x) }
            >
        }""",
        six=6,
        w=W,
    )
    assert kinds(popxl.from_onnx(proto, {"N": 2}).graph) == ["matmul"]
    np.testing.assert_allclose(run(proto, {"x": X})[0], X @ W, atol=1e-6)
    with pytest.raises(UnsupportedModelError, match="Mystery"):
        popxl.from_onnx(proto, {"N": 5})


@pytest.mark.parametrize(("outer", "inner"), [(True, True), (True, False), (False, True)])
def test_nested_branches_on_data_read_outer_tensors(outer, inner):
    proto = parse(
        """g (float[2, 3] x, bool p, bool q) => (float[2, 3] y) {
            y = If(p) <
                then_branch = t () => (float[2, 3] a) {
                    h = Neg(x)
                    a = If(q) <
                        then_branch = tt () => (float[2, 3] c) { c = MatMul(h, w) },
                        else_branch = te () => (float[2, 3] d) { d = Identity(x) }
                    >
                },
                else_branch = e () => (float[2, 3] b) <float[2, 3] local = {1, 2, 3, 4, 5, 6}> { b = Neg(local) }
            >
        }""",
        w=W,
    )
    check_against_onnxruntime(proto, {"x": X, "p": np.array(outer), "q": np.array(inner)})


def loop(trips, condition="Identity(going)", scanned=True):
    outer, inner, step = (", float[?, 2, 3] all", ", float[2, 3] seen", ", all") if scanned else ("", "", "")
    return parse(
        f"""g (float[2, 3] x) => (float[2, 3] y{outer}) {{
            y{step} = Loop(trips, yes, x) <body = b (int64 i, bool going, float[2, 3] h)
            => (bool on, float[2, 3] next{inner}) {{
                count = Cast<to = 1>(i)  m = MatMul(h, w)  t = Tanh(m)  next = Add(t, count)  seen = Sub(h, x)
                top = ReduceMax<keepdims = 0>(next)  on = {condition}
            }}>
        }}""",
        trips=trips,
        yes=True,
        w=W,
        four=4,
        limit=np.float32(3),
    )


@pytest.mark.parametrize(("trips", "repeats"), [(0, 0), (1, 0), (5, 0), (300, 1)])
def test_a_counted_loop(trips, repeats):
    model = check_against_onnxruntime(loop(trips), {"x": X}, tolerance=1e-4)
    assert kinds(model.graph).count("repeat") == repeats


@pytest.mark.parametrize("trips", [300, 2**63 - 1])
def test_a_loop_that_ends_by_a_folded_condition(trips):
    assert kinds(check_against_onnxruntime(loop(trips, "Less(i, four)"), {"x": X}).graph).count("matmul") == 5


def test_a_loop_that_ends_by_its_data_is_a_while_loop_and_has_no_scan_output():
    for trips in (1, 2, 9, 2**63 - 1):
        model = check_against_onnxruntime(loop(trips, "Less(top, limit)", scanned=False), {"x": X})
        assert kinds(model.graph).count("while_loop") == 1
    with pytest.raises(UnsupportedModelError, match="condition is known only at run time"):
        popxl.from_onnx(loop(9, "Less(top, limit)"))


@pytest.mark.parametrize("first", [-1, 1])
def test_a_loop_that_ends_by_its_data_and_slices_by_its_trip_skips_the_late_trips(first):
    proto = parse(
        """g (int64[4] at, float[3] xs) => (float[1] y) {
            y = Loop(four, yes, zero) <body = b (int64 i, bool c, float[1] total) => (bool on, float[1] next) {
                start = Unsqueeze(i, axes)  end = Add(start, one)  place = Slice(at, start, end)
                x = Gather(xs, place)  next = Add(total, x)  on = Greater(x, zero)
            }>
        }""",
        **{"four": 4, "yes": True, "zero": np.float32([0]), "axes": [0], "one": 1},
    )
    feeds = {"at": np.int64([first, 0, 2, 99]), "xs": np.float32([1, 2, -4])}
    assert kinds(check_against_onnxruntime(proto, feeds).graph).count("conditional") == 3


def test_an_endless_loop_is_refused():
    proto = parse(
        "g () => (bool y) { y = Loop(most, yes, yes) <body = b (int64 i, bool c, bool v) => (bool c, bool v) {}> }",
        most=2**63 - 1,
        yes=True,
    )
    with pytest.raises(UnsupportedModelError, match="more than 10000 trips"):
        popxl.from_onnx(proto)


@pytest.mark.parametrize("length", [4, 260])
def test_a_scan_with_axes_and_directions(length):
    proto = parse(
        """g (float[3] start, float[3, N] xs) => (float[3] last, float[3, N] ys) {
            last, ys = Scan(start, xs) <
                num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1], scan_output_directions = [1],
                body = b (float[3] h, float[3] x) => (float[3] next, float[3] y)
                { m = MatMul(h, w) next = Add(m, x) y = Neg(next) }
            >
        }""",
        w=W,
    )
    check_against_onnxruntime(proto, {"start": normal(3), "xs": normal(3, length)})


def test_sequences_are_worked_through_at_import():
    proto = parse(
        """g (float[2, 3] x) => (float[?, ?] y, float[?] last, int64 length) {
            columns = SplitToSequence<axis = 1, keepdims = 0>(x)  fewer = SequenceErase(columns, one)
            last = SequenceAt(fewer, minus)  length = SequenceLength(fewer)  empty = SequenceEmpty()
            grown = Loop(length, , empty) <body = b (int64 i, bool c, seq(float[2]) s) => (bool on, seq(float[2]) t) {
                item = SequenceAt(fewer, i)  t = SequenceInsert(s, item, zero)  on = Identity(c)
            }>
            y = ConcatFromSequence<axis = -1, new_axis = 1>(grown)
        }""",
        zero=0,
        one=1,
        minus=-1,
    )
    check_against_onnxruntime(proto, {"x": X})


@pytest.mark.parametrize(("opset", "lengths"), [(8, '"", '), (9, "")])
def test_a_scans_state_that_decides_a_shape_is_needed_at_import(opset, lengths):
    proto = parse(
        f"""g (int64[1] first, float[1, 2, 3] x) => (int64[1] last, float[1, 2, 3] y) {{
            last, y = Scan <
                num_scan_inputs = 1,
                body = b (int64[1] shape, float[3] row) => (int64[1] kept, float[3] same) {{
                    kept = Identity(shape)  same = Reshape(row, shape)
                }}
            > ({lengths}first, x)
        }}""",
        opset,
    )
    assert load_model(proto).needed_at_import() == {"first"}
