"""An index out of range stops the run and names its node, unless the operator skips it or ONNX gives it a meaning."""

import numpy as np
import pytest

from popxl.errors import BadValueError
from tests.importers.onnx.running import (
    check_against_onnxruntime,
    normal,
    parse,
    run,
    run_onnxruntime,
    single,
)

X, IMAGE = normal(3, 4), normal(1, 1, 2, 2)
WINDOW = {"axes": [0], "sizes": [1]}

# The operator, its inputs for an index, its attributes, and the least and greatest indices that it takes.
CASES = [
    ("Gather", lambda i: [X, [0, i]], {"axis": 1}, -4, 3),
    ("Gather", lambda i: [X, np.int32(i)], {}, -3, 2),
    ("GatherElements", lambda i: [X, [[0, i]]], {}, -3, 2),
    ("GatherND", lambda i: [X, [[1, i]]], {}, -4, 3),
    ("GatherND", lambda i: [X, [[0], [i], [1]]], {"batch_dims": 1}, -4, 3),
    ("MaxUnpool", lambda i: [IMAGE[..., :1, :1], [[[[i]]]]], {"kernel_shape": [2, 2]}, 0, 3),
    ("ReverseSequence", lambda i: [X, [i, 1, 2, 3]], {}, 0, 3),
    ("RoiAlign", lambda i: [IMAGE, np.float32([[-5, -5, 9, 9]]), [i]], {"sampling_ratio": 3}, 0, 0),
    (
        "RNN",
        lambda i: [normal(3, 1, 2), normal(1, 2, 2), normal(1, 2, 2), None, np.int32([i])],
        {"hidden_size": 2},
        0,
        3,
    ),
    ("NegativeLogLikelihoodLoss", lambda i: [X, [0, -100, i]], {"ignore_index": -100}, 0, 3),
    ("SoftmaxCrossEntropyLoss", lambda i: [X, [0, 1, i]], {}, 0, 3),
    ("SoftmaxCrossEntropyLoss", lambda i: [X, [0, 9, i], X[0]], {"ignore_index": 9}, 0, 3),
    ("ai.graphcore.Nll", lambda i: [np.abs(X), np.int32([0, 1, i])], {}, 0, 3),
    ("ai.graphcore.DynamicSlice", lambda i: [X, np.int32([i])], WINDOW, 0, 2),
    ("ai.graphcore.DynamicZero", lambda i: [X, np.int32([i])], WINDOW, 0, 2),
    ("ai.graphcore.DynamicAdd", lambda i: [X, np.int32([i]), X[:1]], WINDOW, 0, 2),
    ("ai.graphcore.DynamicUpdate", lambda i: [X, np.int32([i]), X[:1]], WINDOW, 0, 2),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "low", "high"), CASES, ids=[c[0] for c in CASES])
def test_the_range_of_an_index(op_type, inputs, attributes, low, high):
    domain, _, name = op_type.rpartition(".")
    for index in (low, high):
        proto, feeds = single(op_type, 1 if domain else 18, inputs(index), **attributes)
        run(proto, feeds) if domain else check_against_onnxruntime(proto, feeds)
    for index in (low - 1, high + 1):
        with pytest.raises(
            BadValueError, match=f"(?s)from {low} to {high}.* got {index}.*the {name} node 'o0'"
        ):
            run(*single(op_type, 1 if domain else 18, inputs(index), **attributes))


def test_a_huge_index_does_not_wrap_into_range():
    with pytest.raises(BadValueError, match=str(2**32 + 1)):
        run(*single("GatherND", 18, [X, [[2**32 + 1, 0]]]))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max"])
@pytest.mark.parametrize(
    ("op_type", "good", "bad"),
    [
        ("ScatterElements", [[-3], [2]], [[-4], [3], [2**32 + 1]]),
        ("ScatterND", [[-3, 3], [2, -4]], [[0, 4], [1, -5], [3, 0], [-4, 3], [2**32, 1], [1, 2**32]]),
    ],
)
def test_a_scatter_skips_an_index_out_of_range(op_type, good, bad, reduction):
    def scatter(indices):
        updates = np.arange(2, 2 + len(indices), dtype=np.float32)
        updates = updates if op_type == "ScatterND" else updates[:, None]
        return single(op_type, 18, [X, indices, updates], reduction=reduction)

    np.testing.assert_allclose(run(*scatter(good + bad)), run_onnxruntime(*scatter(good)), rtol=1e-6)


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_grid_may_leave_its_image(mode, padding_mode):
    grid = 4 * normal(1, 3, 3, 2)
    check_against_onnxruntime(*single("GridSample", 18, [IMAGE, grid], mode=mode, padding_mode=padding_mode))


def test_a_place_that_is_not_a_number_is_no_index_error():
    (y,) = run(*single("GridSample", 18, [IMAGE, np.full((1, 1, 1, 2), np.nan, np.float32)]))
    assert not y.any() or np.isnan(y).all()


def test_one_hot_gives_no_class_for_an_index_out_of_range():
    inputs = [np.int64([-4, -3, 2, 3, 2**32]), np.int64(3), np.float32([0, 1])]
    check_against_onnxruntime(*single("OneHot", 18, inputs, constants=[1]))


@pytest.mark.parametrize("most", [2, 9, 20000])
def test_no_trip_reads_after_the_exit(most):
    proto = parse(
        """g (float[3] xs) => (float y) {
            y = Loop(most, yes, zero) <body = b (int64 i, bool c, float total) => (bool on, float next) {
                x = Gather(xs, i)  next = Add(total, x)  on = Greater(x, zero)
            }>
        }""",
        most=most,
        yes=True,
        zero=np.float32(0),
    )
    check_against_onnxruntime(proto, {"xs": np.float32([1, 2, -4])})
