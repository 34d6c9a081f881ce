"""MultiConv, which is several convolutions in one node."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

import popxl
from popxl import Tensor, editing, ops
from popxl.extending import recording
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators.graphcore import standard
from popxl.importers.onnx.operators.windows import Convolution, convolved
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import along, sliced


def _shares(name: str, values: Sequence[Any], sizes: Sequence[int]) -> Iterator[list[Any]]:
    """Each convolution's part of an attribute, which may be empty."""
    if values and len(values) != sum(sizes):
        raise ValueError(f"`{name}` has {len(values)} values, but its convolutions need {list(sizes)}")
    return (list(values[a:b]) for a, b in itertools.pairwise([0, *itertools.accumulate(sizes)]))


def _padded(node: Node, x: Tensor, pads: list[int]) -> Tensor:
    """Zeros around the spatial axes. A negative pad cuts."""
    return standard("Pad")(node, x, np.array(pads), None, np.arange(2, x.rank)) if any(pads) else x


def _spread_out(x: Tensor, gaps: list[int]) -> Tensor:
    """The elements at these distances on the spatial axes, with zeros between them."""
    for axis, gap in enumerate(gaps, 2):
        if gap < 1:
            raise ValueError(f"`inDilations` must be positive, not {gap}")
        if gap > 1:
            widths = [(0, gap - 1 if each == axis + 1 else 0) for each in range(x.rank + 1)]
            shape = (*x.shape[:axis], x.shape[axis] * gap, *x.shape[axis + 1 :])
            x = sliced(ops.pad(ops.unsqueeze(x, axis + 1), widths).reshape(shape), axis, None, 1 - gap)
    return x


@operator("ai.graphcore.MultiConv")
def _multi_conv(
    node: Node,
    *inputs: Tensor,
    dilations: Sequence[int] = (),
    inDilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    outPads: Sequence[int] = (),
    strides: Sequence[int] = (),
    availableMemoryProportions: Sequence[float] = (),
    partialsTypes: Sequence[str] = (),
    planType: Literal["parallel", "serial"] = "parallel",
    perConvReservedTiles: int = 0,
    cycleBackOff: float = 0.0,
    enableConvDithering: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    """Each convolution has three inputs, and its values follow those of the one before in each list.

    The last four attributes say how an IPU shares its tiles between them, which changes no value.
    """
    convolutions = list(zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True))
    ranks, ones = [weight.rank - 2 for _, weight, _ in convolutions], [1] * len(convolutions)
    _shares("enableConvDithering", enableConvDithering, ones)
    settings = zip(
        convolutions,
        _shares("dilations", dilations, ranks),
        _shares("inDilations", inDilations, ranks),
        _shares("pads", pads, [2 * rank for rank in ranks]),
        _shares("outPads", outPads, [2 * rank for rank in ranks]),
        _shares("strides", strides, ranks),
        _shares("availableMemoryProportions", availableMemoryProportions, ones),
        _shares("partialsTypes", [name.lower() for name in partialsTypes], ones),
        strict=True,
    )
    results = []
    for (x, weight, bias), gaps, input_gaps, before, after, steps, memory, partials in settings:
        if x.rank < 3 or x.rank != weight.rank or x.shape[1] % weight.shape[1]:
            raise ValueError(
                f"an input of the shape {x.shape} does not suit a weight of the shape {weight.shape}"
            )
        if not {*partials} <= {"half", "float"}:
            raise ValueError(f'a partials type is "float" or "half", not {partials[0]!r}')
        own = dataclasses.replace(node, partials_type=partials[0]) if partials else node
        cut = _padded(node, _spread_out(x, input_gaps), before if min(before, default=0) < 0 else [])
        padding = None if min(before, default=0) < 0 else before
        conv = Convolution(dilations=gaps, group=x.shape[1] // weight.shape[1], pads=padding, strides=steps)
        with recording(popxl.gcg()) as created:
            y = convolved(own, cut, weight, None if any(after) else bias, conv=conv)
        for op in created if memory else ():
            if "available_memory_proportion" in op.attributes:
                editing.set_hint(op, "available_memory_proportion", memory[0])
        y = _padded(node, y, after)
        results.append(y + along(bias, 1, y.rank) if any(after) and bias is not None else y)
    return tuple(results)
