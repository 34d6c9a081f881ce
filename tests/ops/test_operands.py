"""The rules on operands that all ops share, tried on every row whose call is a plain one."""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.ops.checks import make_inputs
from tests.ops.programs import popxl_dtype
from tests.ops.table import all_cases

PLAIN_ROWS = {
    case.op: case
    for _, case in reversed(list(all_cases()))
    if not case.call and case.inputs and case.replicas == 1
}
every_op = pytest.mark.parametrize("case", PLAIN_ROWS.values(), ids=lambda case: case.op.__name__)


def operands(case):
    arrays = make_inputs(case, case.dtypes[0])
    dtypes = map(popxl_dtype, arrays)
    return [popxl.constant(a.view(dtype.as_numpy()), dtype) for a, dtype in zip(arrays, dtypes, strict=True)]


@every_op
def test_operands_must_be_tensors_of_the_current_graph(case):
    ir = popxl.Ir()
    with ir.main_graph:
        tensors = operands(case)
        with pytest.raises(TypeError, match="tensor"):
            case.apply(case.op, [np.ones(tensors[0].shape), *tensors[1:]])
        with ir.create_empty_graph(), pytest.raises(ValueError, match="graph"):
            case.apply(case.op, tensors)
    with pytest.raises(RuntimeError, match="graph"):
        case.apply(case.op, tensors)


def placed(ipu, dtype=popxl.float32):
    with popxl.ipu(ipu):
        return ops.init((2, 2), dtype)


CALLS = {
    "add": lambda a, b: ops.add(placed(a), placed(b)),
    "mixed_mul": lambda a, b: ops.mul(placed(a, popxl.float16), ops.ipu_copy(placed(0)[0, 0], b)),
    "pow": lambda a, b: ops.pow(placed(a), placed(b)),
    "maximum": lambda a, b: ops.maximum(placed(a), placed(a), placed(b)),
    "mixed_equal": lambda a, b: ops.equal(placed(a, popxl.float16), placed(b)),
    "logical_and": lambda a, b: ops.logical_and(placed(a), placed(b)),
    "where": lambda a, b: ops.where(placed(a, popxl.int32), placed(b), placed(b)),
    "concat": lambda a, b: ops.concat([placed(a), placed(b)]),
    "matmul": lambda a, b: ops.matmul(placed(a), placed(b), output_type=popxl.int32),
    "scaled_add_": lambda a, b: ops.scaled_add_(placed(a), placed(b)),
    "accumulate_": lambda a, b: ops.var_updates.accumulate_(placed(a), placed(b)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_operands_are_compared_with_each_other_and_not_with_the_context(call):
    with popxl.Ir().main_graph:
        assert call(1, 1).ipu == 0
        with pytest.raises(ValueError, match="ipu_copy"):
            call(1, 0)


def test_adam_var_update_does_not_compare_its_operands_places(ir):
    norm = placed(1)[0, 0]
    assert ops.var_updates.adam_var_update(placed(0), placed(1), norm, norm).ipu == 0


@pytest.mark.parametrize("op", [ops.add, ops.matmul, ops.equal, ops.rms_norm, ops.var_updates.accumulate_])
def test_operands_must_share_a_tile_set(op, ir):
    t = ops.init((2,), popxl.float32)
    with pytest.raises(ValueError, match="io_tile_copy"):
        op(t, ops.io_tile_copy(t))
