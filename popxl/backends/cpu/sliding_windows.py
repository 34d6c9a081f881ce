"""The engine's kernels for convolutions and pools, whose operands have the channels last."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from popxl._base.arguments import Shape
from popxl._ir import OpKind, Rule, Tensor, TensorSpec, View
from popxl.backends.cpu.kernel_call import (
    VECTOR_FLOATS,
    Kernel,
    KernelCall,
    OwnExpansion,
    epilogue_call,
    kernel_reads,
    sum_attributes,
)
from popxl.compiler import Instruction
from popxl.compiler.target import OpQuery
from popxl.ops.conv import conv, conv_input_grad, conv_weight_grad
from popxl.ops.define import Result, op
from popxl.ops.partials import half_conv, half_conv_weight_grad
from popxl.ops.pooling import (
    average_pool,
    average_pool_grad,
    max_pool,
    max_pool_breaking_ties_grad,
    max_pool_grad,
)

_LARGEST_SERIAL_SUM = 2048  # the kernel would drift over a larger window, so that becomes a pairwise sum
_LARGEST_ATTRIBUTE = 2**20
_MOST_NUMBERED_TAPS = 256  # every vector float holds these numbers exactly


@op(exact=True)
def max_pool_taps(t: Tensor, largest: Tensor, **pool: Any) -> Result:
    """The row-major number of the first tap of each window that holds `largest` or NaN, or -1, as a float."""
    return Result(largest.spec, **pool)


@op()
def max_pool_taps_grad(taps: Tensor, dy: Tensor, shape: Shape, **pool: Any) -> Result:
    """An image of `shape`, in which each window's gradient goes to the tap of that number."""
    return Result(TensorSpec(shape, dy.dtype), **pool)


class Window(NamedTuple):
    """A sliding-window kernel. It reads so many images and then weights, and writes an image or weights."""

    name: str
    images: int
    weights: int = 0
    writes_image: bool = True


WINDOWS = {
    conv.kind: Window("conv", 1, 1),
    conv_input_grad.kind: Window("conv_input_grad", 1, 1),
    conv_weight_grad.kind: Window("conv_weight_grad", 2, writes_image=False),
    half_conv.kind: Window("conv", 1, 1),
    half_conv_weight_grad.kind: Window("conv_weight_grad", 2, writes_image=False),
    max_pool.kind: Window("max_pool", 1),
    max_pool_grad.kind: Window("max_pool_grad", 3),
    max_pool_taps.kind: Window("max_pool_taps", 2),
    max_pool_taps_grad.kind: Window("max_pool_taps_grad", 2),
    average_pool.kind: Window("average_pool", 1),
    average_pool_grad.kind: Window("average_pool_grad", 1),
}

# Their operands are what the kernel reads, then those of a map whose input 0, the result, is left out.
WINDOWS_WITH_MAP = {kind: OpKind(f"{kind.name}+map", elementwise=True) for kind in WINDOWS}


def channels_moved_last(view: View) -> View:
    """`(N, C, *spatial)` as `(N, *spatial, C)`."""
    return view.transpose([0, *range(2, len(view.shape)), 1])


def takes_epilogue(window: Instruction, operands: Iterable[View]) -> bool:
    """Whether a kernel can run a map of these, whose channels are last. Weights go a row for each filter."""
    if WINDOWS[window.kind].writes_image:
        return True
    x, dy = window.operands[:2]
    rows = (
        view.transpose([0, len(view.shape) - 1, *range(1, len(view.shape) - 1)]).strided_reshape(
            (view.shape[0], view.size // view.shape[0])
        )
        for view in operands
    )
    return not 1 < window.attributes["groups"] == x.shape[1] == dy.shape[1] and None not in rows


def _call(window: Window, instruction: Instruction) -> KernelCall:
    given, count = instruction.attributes, window.images + window.weights
    attributes = {
        "stride": given["stride"],
        "dilation": given["dilation"],
        "start": given["padding"][: len(given["stride"])],
        **({"groups": given["groups"]} if "groups" in given else {"kernel": given["kernel_size"]}),
        **sum_attributes(instruction),
    }
    reads = [channels_moved_last(view) for view in instruction.operands[:count]]
    reads += kernel_reads(instruction)[count:]
    if "program" in given:
        return KernelCall(window.name, reads, (), attributes, epilogue_call(instruction))
    return KernelCall(window.name, reads, [channels_moved_last(instruction.operands[-1])], attributes)


def _accepts(query: OpQuery) -> bool:
    given = query.attributes
    numbers = (*given["stride"], *given["dilation"], *given["padding"], *given.get("kernel_size", ()))
    return (
        query.specs[0].dtype in VECTOR_FLOATS
        and all(0 not in spec.shape for spec in query.specs)
        and max(map(abs, numbers)) <= _LARGEST_ATTRIBUTE
        and max(given.get("in_dilations", [1])) == 1
        and (
            query.definition is not average_pool.kind
            or math.prod(given["kernel_size"]) <= _LARGEST_SERIAL_SUM
        )
        and not any(given.get("out_pads", ()))
    )


def _through_taps(t: Tensor, largest: Tensor, dy: Tensor, **given: Any) -> Tensor:
    pool = {name: given[name] for name in ("kernel_size", "stride", "padding", "dilation")}
    return max_pool_taps_grad(max_pool_taps(t, largest, **pool), dy, t.shape, **pool)


WINDOW_EXPANSIONS = {
    max_pool_breaking_ties_grad.kind: OwnExpansion(
        Rule(_through_taps),
        lambda query: _accepts(query) and math.prod(query.attributes["kernel_size"]) <= _MOST_NUMBERED_TAPS,
    )
}
WINDOW_KERNELS = {
    **{kind: Kernel(functools.partial(_call, window), _accepts) for kind, window in WINDOWS.items()},
    **{fused: Kernel(functools.partial(_call, WINDOWS[kind])) for kind, fused in WINDOWS_WITH_MAP.items()},
}
