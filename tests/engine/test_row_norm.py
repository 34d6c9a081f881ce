import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.engine.harness import in_native_dtype, run_kernel
from tests.engine.layouts import normal

SHAPES = [(1, 1), (35, 10), (3, 16), (700, 77), (2, 9001), (0, 4), (4, 0)]
TOLERANCES = {np.float16: 6e-4, ml_dtypes.bfloat16: 4e-3, np.float32: 2e-6}
FORMS = {"plain": (True, 0), "rms": (False, 1), "layer": (True, 2)}  # centred, and how many parameters
EPS = 1e-3


def operands(shape, dtype, count):
    """x, far from zero, its gradient, and the parameters."""
    parameters = [normal(shape[1], dtype, seed) for seed in range(2, 2 + count)]
    return (normal(shape) * 3 + 500).astype(dtype), normal(shape, dtype, 1), parameters


def exact(x, dy, parameters, centred):
    inputs = [torch.from_numpy(a.astype(np.float64)).requires_grad_() for a in (x, *parameters)]
    norm = functional.layer_norm if centred else functional.rms_norm
    y = norm(inputs[0], x.shape[1:], *inputs[1:], eps=EPS)
    return [
        t.detach().numpy()
        for t in (y, *torch.autograd.grad(y, inputs, torch.from_numpy(dy.astype(np.float64))))
    ]


def computed(x, dy, parameters, centred):
    y, *gradients = (np.full_like(a, 7) for a in (x, x, *parameters))
    attributes = {"eps": EPS, "centred": centred}
    run_kernel("row_norm", [x, *parameters], [y], attributes)
    run_kernel("row_norm_grad", [x, dy, *parameters[:1]], gradients, attributes)
    return [y, *gradients]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_values_and_gradients(isa, shape, form, dtype):
    centred, count = FORMS[form]
    arguments = *operands(shape, dtype, count), centred
    for found, expected in zip(computed(*arguments), exact(*arguments), strict=True):
        size = np.abs(expected).max(initial=0)
        np.testing.assert_allclose(
            in_native_dtype(found), expected, rtol=TOLERANCES[dtype], atol=1e-6 * size + 1e-7
        )


def test_a_row_that_is_not_finite_spares_the_others(isa):
    x, dy, parameters = operands((5, 21), np.float32, 2)
    x[1, 20], x[3, 0] = np.nan, np.inf
    for found, expected in zip(
        computed(x, dy, parameters, True), exact(x, dy, parameters, True), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_results_do_not_depend_on_threads(set_threads):
    arguments = *operands((3001, 77), np.float32, 2), True
    set_threads(1)
    alone = computed(*arguments)
    set_threads(3)
    for found, expected in zip(computed(*arguments), alone, strict=True):
        np.testing.assert_array_equal(found, expected)


X, ROW = normal((3, 4)), normal(4)


@pytest.mark.parametrize(
    ("name", "reads", "writes", "message"),
    [
        ("row_norm", [X.astype(np.float64)], [X.astype(np.float64)], "a float of 16 or 32 bits"),
        ("row_norm", [X, ROW.astype(np.float16)], [X.copy()], "one dtype"),
        ("row_norm", [X, ROW, normal(3)], [X.copy()], "shape"),
        ("row_norm", [X], [normal((3, 5))], "shape"),
        ("row_norm", [X.T], [normal((4, 3))], "contiguous"),
        ("row_norm", [ROW], [ROW.copy()], "matrix"),
        ("row_norm", [], [X.copy()], "number of operands"),
        ("row_norm_grad", [X, X, ROW], [X.copy()], "number of operands"),
        ("row_norm_grad", [X, X], [X.copy(), ROW.copy()], "number of operands"),
        ("row_norm_grad", [X, X, ROW], [X.copy(), normal(3)], "shape"),
    ],
)
def test_bad_operands_are_refused(name, reads, writes, message):
    with pytest.raises(ValueError, match=message):
        run_kernel(name, reads, writes, {"eps": EPS, "centred": True})
