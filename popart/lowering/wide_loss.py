"""Computes the last steps of a float16 loss in float32, for a loss scale that float16 cannot hold."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
from onnx import NodeProto

import popxl
from popxl import Tensor, ops
from popxl.importers.onnx import Converter

# The gradient shrinks in the first, which divide it among many elements, and goes through the others whole.
_REDUCING = {"Nll", "L1", "IdentityLoss", "ReduceMean", "ReduceSum"}
_PASSING = {"Add", "Sub", "Sum", "Mean", "Mul", "Div", "Neg", "Scale", "Identity", "Reshape", "Squeeze"}


def wide_name(id: str) -> str:
    """What the float32 form of a tensor is called."""
    return "Float32___" + id


def last_steps(nodes: Sequence[NodeProto], loss: str, kept: Collection[str]) -> set[str]:
    """The outputs to widen: from the loss back to its reductions, with a softmax that an Nll takes.

    Args:
        nodes: In order.
        loss: Its id.
        kept: The tensors whose own gradients are wanted, which therefore must stay on the way to the loss.
    """
    kinds, found = {loss: _PASSING | _REDUCING}, set()
    for node in reversed(nodes):
        id = next(iter(node.output), "")
        if node.op_type in kinds.get(id, ()) and id not in kept:
            found.add(id)
            if node.op_type in _PASSING:
                kinds |= dict.fromkeys(node.input, _PASSING | _REDUCING)
            else:
                kinds |= dict.fromkeys(
                    node.input, {"Nll"} if node.op_type != "Nll" else {"Softmax", "LogSoftmax"}
                )
    return found


def convert_wide(converter: Converter, node: NodeProto) -> None:
    """Convert a node again, from the float32 forms of its float16 inputs."""
    wide = NodeProto()
    wide.CopyFrom(node)
    wide.output[0] = wide_name(node.output[0])
    for index, id in enumerate(node.input):
        value = converter.value(id) if id else None
        if isinstance(value, Tensor) and value.dtype is popxl.float16:
            wide.input[index] = wide_name(id)
            if wide_name(id) not in converter:
                converter[wide_name(id)] = ops.cast(value, popxl.float32)
        elif isinstance(value, np.ndarray) and value.dtype == np.float16:
            wide.input[index] = wide_name(id)
            converter[wide_name(id)] = value.astype(np.float32)
    converter.convert([wide])
