"""What programs import from beneath `popxl.ops`."""

import importlib
from typing import get_args

import pytest

import popxl
from popxl import ops
from popxl.ops.call import CallSiteInfo
from popxl.ops.collectives.collectives import CollectiveOps
from popxl.ops.conv import PadType
from popxl.ops.utils import (
    cast_if_needed,
    check_in_graph,
    check_tensor_ipu_and_tile_set,
    handle_negative_axis,
)


@pytest.mark.parametrize("name", ["call", "conditional", "conv", "repeat"])
def test_an_op_outranks_the_module_of_its_name(name):
    module = importlib.import_module(f"popxl.ops.{name}")
    assert getattr(ops, name) is getattr(module, name)


def test_types():
    assert CallSiteInfo is ops.CallSiteInfo
    assert set(get_args(PadType)) == {"not_set", "valid", "same_upper", "same_lower"}
    assert {"add", "mean", "mul", "min", "max"} <= set(get_args(CollectiveOps))


def test_the_checks_name_the_keyword_at_fault(ir):
    t = ops.init((2,), popxl.float32)
    check_in_graph(ir.main_graph, mine=t)
    check_tensor_ipu_and_tile_set(near=t, unplaced=popxl.constant(1))
    with pytest.raises(TypeError, match="`mine`"):
        check_in_graph(ir.main_graph, fine=t, mine=1)
    with pytest.raises(ValueError, match="`mine`"):
        check_in_graph(ir.create_empty_graph(), mine=t)
    with pytest.raises(ValueError, match="`far`"):
        check_tensor_ipu_and_tile_set(near=t, far=t.copy_to_ipu(1))


def test_conversions(ir):
    t = ops.init((2, 3, 4), popxl.float32)
    assert cast_if_needed(t, popxl.float32) is t
    assert cast_if_needed(t, popxl.int32).dtype is popxl.int32
    assert [handle_negative_axis(t, axis) for axis in (-3, -1, 0, 2)] == [0, 2, 0, 2]
