"""evaluate and assert_fits."""

import numpy as np
import pytest
import torch

import popxl
from popxl import ops
from popxl.errors import BadValueError
from popxl.testing import assert_fits, evaluate
from tests.building import refused, store


def test_any_host_data_goes_in_and_the_structure_comes_back():
    def fn(a, b, c, d):
        return {"sum": a + b + c + d, "rest": [(ops.argmax(c, 0), None), a]}

    found = evaluate(fn, np.ones(2), torch.ones(2, requires_grad=True), [1.0, 3.0], 0.5)
    np.testing.assert_equal(found, {"sum": [3.5, 5.5], "rest": [(1, None), [1, 1]]})
    assert (found["sum"].dtype, type(found["rest"]), type(found["rest"][0])) == (np.float32, list, tuple)
    assert evaluate(ops.exp, np.ones(2), downcast=False).dtype == np.float64


def test_variables_calls_writes_and_ipus_inside_another_ir():
    def fn(x):
        before = x * 1
        x += popxl.variable([1.0, 2.0])
        (y,) = ops.call(popxl.gir().create_graph(lambda t: t * t, x), x)
        return before, y.copy_to_ipu(1)

    x = np.ones(2, np.float32)
    with popxl.Ir().main_graph, popxl.ipu(3):
        np.testing.assert_equal(evaluate(fn, x, device="ipu_model"), ([1, 1], [4, 9]))
    assert x.tolist() == [1, 1]


def test_keywords():
    total = evaluate(
        lambda x, k: ops.collectives.replicated_all_reduce(x) * k, [[1.0], [2.0]], 2.0, replicas=2
    )
    assert total.tolist() == [[6], [6]]
    rounded = evaluate(lambda x: x + 0.25, np.full(4000, 1024, np.float16), enableStochasticRounding=True)
    assert rounded.mean(dtype=float) == pytest.approx(1024.25, abs=0.03)
    with pytest.raises(BadValueError):
        evaluate(ops.log, -1.0, debug=True)


def test_misuse_of_evaluate():
    for arguments, keywords, error, message in [
        (([1.0], ops.relu), {}, TypeError, "function of tensors"),
        ((ops.relu, 1.0, 2.0), {}, TypeError, "cannot take 2 arrays"),
        ((ops.relu, "one"), {}, TypeError, "`t`: host data"),
        ((lambda x: None, 1.0), {}, TypeError, "must return tensors"),
        ((lambda x: (x, 1), 1.0), {}, TypeError, "must return tensors"),
        ((ops.relu, [1.0] * 3), {"replicas": 2}, ValueError, "first axis of 2"),
        ((ops.relu, 1.0), {"stochastic_rounding": True}, TypeError, "Did you mean"),
    ]:
        with refused(error, message):
            evaluate(*arguments, **keywords)


def holding(mebibytes, dtype=popxl.float16):
    """A program with a variable of this size on IPU 1."""
    ir = popxl.Ir()
    with ir.main_graph, popxl.ipu(1):
        store(ops.sum(popxl.variable(popxl.DeferredData((mebibytes, 2**19), dtype, list), name="table")))
    return ir


def test_the_margin_is_the_share_that_stays_free():
    ir = holding(450)  # half of the chip
    assert assert_fits(ir, margin=0.4).fits
    message = (
        r"(?s)60% .*IPU 1 is over by \d+\.\d MiB.*450\.0 MiB  table: float16.*test_evaluate_and_fit\.py:\d+"
    )
    with pytest.raises(AssertionError, match=message) as caught:
        assert_fits(ir, margin=0.6)
    assert "IPU 0" not in str(caught.value)
    with pytest.raises(AssertionError, match="IPU 1 is over"):
        assert_fits(ir, chip=popxl.Chip(tiles=500))


def test_bfloat16_does_not_fit():
    with pytest.raises(AssertionError, match="no bfloat16"):
        assert_fits(holding(1, popxl.bfloat16))


def test_misuse_of_assert_fits():
    for margin, error in [(10, ValueError), (-0.1, ValueError), (np.nan, ValueError), ("10%", TypeError)]:
        with refused(error, "margin"):
            assert_fits(holding(1), margin=margin)
    with refused(ValueError, "no ops"):
        assert_fits(popxl.Ir())
    with refused(TypeError, "needs an Ir"):
        assert_fits(popxl.Ir().main_graph)
