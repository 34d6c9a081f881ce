"""How convolutions and pools are put to the engine's kernels, whose operands have the channels last."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from popxl import dtypes
from popxl._ir import OpKind, View
from popxl.backends.cpu.kernel_call import Kernel, KernelCall, epilogue_call
from popxl.compiler import Instruction
from popxl.compiler.target import OpQuery

_LARGEST_SERIAL_SUM = 2048  # the kernel would drift over a larger window, so that becomes a pairwise sum
_LARGEST_ATTRIBUTE = 2**20


class Roles(NamedTuple):
    """A kind reads images and then weights, and writes one or the other."""

    images: int
    weights: int = 0
    writes_image: bool = True


WINDOW_ROLES = {
    "conv": Roles(1, 1),
    "conv_input_grad": Roles(1, 1),
    "conv_weight_grad": Roles(2, writes_image=False),
    "max_pool": Roles(1),
    "max_pool_grad": Roles(3),
    "average_pool": Roles(1),
    "average_pool_grad": Roles(1),
}

# Their operands are what the kernel reads, then those of a map whose input 0, the result, is left out.
WINDOWS_WITH_MAP = {
    name: OpKind(f"{name}+map", elementwise=True)
    for name, roles in WINDOW_ROLES.items()
    if roles.writes_image
}


def channels_moved_last(view: View) -> View:
    """`(N, C, *spatial)` as `(N, *spatial, C)`."""
    return view.transpose([0, *range(2, len(view.shape)), 1])


def _call(name: str, instruction: Instruction) -> KernelCall:
    given, count = instruction.attributes, WINDOW_ROLES[name].images + WINDOW_ROLES[name].weights
    attributes = {
        "stride": given["stride"],
        "dilation": given["dilation"],
        "start": given["padding"][: len(given["stride"])],
        **({"groups": given["groups"]} if "groups" in given else {"kernel": given["kernel_size"]}),
    }
    reads = [channels_moved_last(view) for view in instruction.operands[:count]]
    if "program" in given:
        return KernelCall(name, reads, (), attributes, epilogue_call(instruction, count))
    return KernelCall(name, reads, [channels_moved_last(instruction.operands[-1])], attributes)


def _accepts(query: OpQuery) -> bool:
    given = query.attributes
    numbers = (*given["stride"], *given["dilation"], *given["padding"], *given.get("kernel_size", ()))
    return (
        all(spec.dtype in (dtypes.float16, dtypes.float32) and 0 not in spec.shape for spec in query.specs)
        and max(map(abs, numbers)) <= _LARGEST_ATTRIBUTE
        and max(given.get("in_dilations", [1])) == 1
        and (query.kind != "average_pool" or math.prod(given["kernel_size"]) <= _LARGEST_SERIAL_SUM)
        and not any(given.get("out_pads", ()))
    )


WINDOW_KERNELS = {
    **{name: Kernel(functools.partial(_call, name), _accepts) for name in WINDOW_ROLES},
    **{kind.name: Kernel(functools.partial(_call, name)) for name, kind in WINDOWS_WITH_MAP.items()},
}
