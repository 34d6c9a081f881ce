import ml_dtypes
import numpy as np
import pytest

import popxl
from popxl import ops
from tests.ops.programs import evaluate, gradients_of

X = np.float32([1, 2])
NAN, INF = np.nan, np.inf


@pytest.fixture
def printed(capfd):
    """What a function of arrays writes to file descriptor 2, which must be the same on both back ends."""

    def run(function, *arrays, **options):
        evaluate(function, *arrays, **options)
        out, err = capfd.readouterr()
        assert not out and err == err[: len(err) // 2] * 2
        return err[: len(err) // 2]

    return run


@pytest.fixture
def text(printed):
    def run(array, **options):
        line = printed(lambda t: ops.print_tensor(t, "v", **options), array)
        assert line.startswith("v: ") and line.endswith("\n")
        return line[3:-1]

    return run


@pytest.mark.parametrize(
    ("array", "options", "expected"),
    [
        (np.int32([3, 40]), {}, "[ 3 40]"),
        (np.int32([3, 4000]), {"digits": 2}, "[   3 4000]"),
        (np.int32([3, 40]), {"digits": 0}, "[3 40]"),
        (np.uint64(2**64 - 1), {}, "18446744073709551615"),
        (np.array([True, False]), {}, "[ True False]"),
        (np.zeros((2, 0), np.float32), {}, "[]"),
        (np.float32([2.5, 0.125]), {}, "[2.5000000 0.1250000]"),
        (np.float16([-12.5, 0.125]), {}, "[-12.500000   0.125000]"),
        (np.float32([0, 0]), {"digits": 2}, "[0.0 0.0]"),
        (np.float32([9.999, 1]), {"digits": 3}, "[10.0  1.0]"),
        (np.float32([NAN, -INF, 1]), {"digits": 2}, "[ nan -inf  1.0]"),
        (np.float32([1e10, 2e10]), {"digits": 3}, "[1.00e+10 2.00e+10]"),
        (np.float32([1, -1e-5]), {"digits": 3}, "[ 1.00e+00 -1.00e-05]"),
        (np.float32([0.002]), {"digits": 2}, "[2.0e-03]"),
        (np.float32([1e5, 1e-5]), {"digits": 3, "float_format": "fixed"}, "[100000      0]"),
        (np.float32([2.5]), {"float_format": "scientific"}, "[2.5000000e+00]"),
        (np.float32([2.5, 100, 2**-20]), {"float_format": "none"}, "[2.5 100 9.5367432e-07]"),
        (np.float32([2.5, 100]), {"digits": 0}, "[2.5 100]"),
        (np.complex64([1 + 2j, -3j]), {"digits": 2}, "[ 1.0+2.0j -0.0-3.0j]"),
        (np.array([240, NAN], ml_dtypes.float8_e4m3fnuz), {"digits": 4}, "[240.0   nan]"),
        (np.array([-0.5], ml_dtypes.float8_e5m2fnuz), {"digits": 2}, "[-0.5]"),
        (
            np.int8([[1, 2], [3, 4]]),
            {"separator": ",", "open_bracket": "{", "close_bracket": "}"},
            "{{1,2},\n {3,4}}",
        ),
        (np.arange(9), {"summarise_threshold": 8, "edge_items": 2}, "[0 1 ... 7 8]"),
        (np.arange(9), {"summarise_threshold": 8, "edge_items": 0}, "[...]"),
        (np.arange(9), {"summarise_threshold": 9}, "[0 1 2 3 4 5 6 7 8]"),
        (np.arange(9), {"max_line_width": 12}, "[0 1 2 3\n 4 5 6 7 8]"),
    ],
)
def test_formats(text, array, options, expected):
    assert text(array, **options) == expected


@pytest.mark.parametrize("shape", [(4,), (2, 3), (2, 2, 3), (2, 1, 2, 2), (1001,), (40, 40), (8, 2, 70)])
def test_the_layout_is_numpys(text, shape):
    array = np.arange(np.prod(shape)).reshape(shape) - 5
    assert text(array) == np.array2string(array)


def test_lines_wrap_and_zero_lifts_the_limits(text):
    array = np.arange(2000).reshape(2, 1000)
    wrapped = "v: " + text(array, summarise_threshold=0)
    assert 70 < max(map(len, wrapped.splitlines())) <= 75
    whole = text(array, summarise_threshold=0, max_line_width=0)
    assert whole == np.array2string(array, max_line_width=10**6, threshold=10**6)
    assert wrapped.split()[1:] == whole.split()


def test_titles(printed):
    def inner(x):
        return [ops.print_tensor(x, title) for title in (None, "", "{0} %s [red]é\ud800")]

    graphs = []

    def outer(x):
        graphs.append(popxl.gir().create_graph(inner, x))
        return ops.call(graphs[0], x)

    lines = printed(outer, np.int32(7)).splitlines()
    assert lines == ["print_x: 7", f"{graphs[0].inputs[0].id}: 7", "{0} %s [red]é\\ud800: 7"]


def test_every_execution_prints_even_if_the_result_is_unused(printed):
    def step(x):
        ops.print_tensor(x, "x")
        ops.print_tensor(x, "never", print_self=False)
        return x + 1

    def loop(x):
        ops.repeat(popxl.gir().create_graph(step, x), 3, x)
        return []

    assert printed(loop, np.int32(0)) == "x: 0\nx: 1\nx: 2\n"


def test_replicas_print_in_order(printed):
    lines = printed(lambda x: ops.print_tensor(ops.print_tensor(x, "a"), "b"), np.arange(3), replicas=3)
    assert lines == "a: 0\na: 1\na: 2\nb: 0\nb: 1\nb: 2\n"


@pytest.mark.parametrize("print_self", [True, False])
def test_the_result_is_a_copy(print_self):
    def overwrite(x):
        y = ops.print_tensor(x, print_self=print_self)
        y += 1
        return x, y

    for results in evaluate(overwrite, X).values():
        np.testing.assert_array_equal(results, [X, X + 1])


@pytest.mark.parametrize("print_self", [True, False])
@pytest.mark.parametrize("print_gradient", [True, False])
def test_gradients_print_on_request(printed, print_self, print_gradient):
    def forward(x):
        return ops.print_tensor(x, "x", print_self, print_gradient, digits=1) * 3

    expected = "x: [1 2]\n" * print_self + "x_gradient: [3 6]\n" * print_gradient
    assert printed(gradients_of(forward, 1, [0]), X, X) == expected


def test_a_gradient_that_bypasses_the_result_is_not_printed(printed):
    def forward(x):
        ops.print_tensor(x, "x", print_gradient=True, digits=1)
        return x * 3

    assert printed(gradients_of(forward, 1, [0]), X, X) == "x: [1 2]\n"


def printed_square(x: popxl.Tensor) -> popxl.Tensor:
    y = ops.print_tensor(x, "x", print_gradient=True, digits=1)
    return y * y


def called_square(x):
    y = ops.call(popxl.gir().create_graph(lambda x: ops.print_tensor(x, "x", True, True, digits=1), x), x)[0]
    return y * y


def in_a_branch(body):
    def forward(x):
        branches = [popxl.gir().create_graph(function, x) for function in (body, ops.negate)]
        return ops.conditional(popxl.constant(True), *branches, [x], [x])

    return forward


@pytest.mark.parametrize("wrap", [in_a_branch, popxl.custom_op])
@pytest.mark.parametrize("body", [printed_square, called_square])
def test_a_recomputed_print_is_silent(printed, wrap, body):
    assert printed(gradients_of(wrap(body), 1, [0]), X, X) == "x: [1 2]\nx_gradient: [2 8]\n"
