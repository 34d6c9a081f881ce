"""Types, numbers, names and views as C++ text."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping

import numpy as np

from popxl import dtypes
from popxl._base.arguments import Shape
from popxl._ir import Constant, View
from popxl.compiler.program import Origin

TYPES = {
    dtypes.bool: "BOOL",
    dtypes.int8: "SIGNED_CHAR",
    dtypes.uint8: "UNSIGNED_CHAR",
    dtypes.int16: "SHORT",
    dtypes.uint16: "UNSIGNED_SHORT",
    dtypes.int32: "INT",
    dtypes.uint32: "UNSIGNED_INT",
    dtypes.int64: "LONGLONG",
    dtypes.uint64: "UNSIGNED_LONGLONG",
    dtypes.float16: "HALF",
    dtypes.float32: "FLOAT",
    # QUARTER needs a metadata tensor, so only the calls that compute on float8 see that type.
    dtypes.float8_143: "UNSIGNED_CHAR",
    dtypes.float8_152: "UNSIGNED_CHAR",
}

_SUFFIXES = {dtypes.uint32: "u", dtypes.int64: "ll", dtypes.uint64: "ull"}
_LONGEST_TEXT, _LONGEST_NAME = 120, 32


def plain(text: str) -> str:
    """A user's text with only characters that mean nothing in a C++ comment or string."""
    return re.sub(r"[^A-Za-z0-9 _.,:/()\[\]<>=+-]", "_", text[:_LONGEST_TEXT])


def quoted(text: str) -> str:
    """A string literal, for Poplar's debug names."""
    return f'"{plain(text)}"'


def exact(text: object) -> str:
    """A string literal with a user's very text, in which any unusual byte is an escape."""
    escaped = re.sub(
        rb"[^A-Za-z0-9 _.,:=-]", lambda m: b"\\%03o" % m[0][0], str(text).encode(errors="replace")
    )
    return f'"{escaped.decode()}"'


def identifier(prefix: str, hint: str) -> str:
    """A name that is unique if `prefix` is, and that recalls a user's name."""
    return "_".join([prefix, *re.findall(r"[A-Za-z0-9]+", hint[:_LONGEST_NAME])])


def describe(origin: Origin) -> str:
    """The user's op and its line."""
    return plain(f"{origin.source.short} {'/'.join((*origin.name_scopes, origin.kind))}")


def braces(items: Iterable[object]) -> str:
    """An initialiser list."""
    return f"{{{', '.join(map(str, items))}}}"


def option_flags(options: Mapping[str, object]) -> str:
    """Poplar's OptionFlags, without the options that are None."""
    pairs = (braces((quoted(key), quoted(str(value)))) for key, value in options.items() if value is not None)
    return braces(pairs)


def literal(value: float, dtype: dtypes.dtype) -> str:
    """A number whose C++ type suits the dtype. It is a float for float16, and an int for narrow integers."""
    if dtype is dtypes.bool:
        return "true" if value else "false"
    if dtype in (dtypes.float16, dtypes.float32):
        if math.isnan(value):
            return "kNan"
        if math.isinf(value):
            return "kInfinity" if value > 0 else "-kInfinity"
        # The fewest digits that give this float32 back. `str` would follow the user's print options.
        return f"{float(np.format_float_scientific(np.float32(value)))}f"
    suffix = _SUFFIXES.get(dtype, "")
    if value == -(2 ** (8 * max(dtype.itemsize, 4) - 1)):  # its magnitude alone would take a wider type
        return f"({int(value) + 1}{suffix} - 1)"
    return f"{int(value)}{suffix}"


def scalar_of(view: View) -> float | None:
    """The number that a view repeats, if it is one element of a constant. Float8 gives its bits."""
    constant = view.buffer.tensor
    if view.buffer.role != "constant" or not isinstance(constant, Constant) or any(view.strides):
        return None
    data = constant.data.view(np.uint8) if constant.data.dtype.names else constant.data
    number: float = data.flat[view.offset].item()
    return number


def reshaped(tensor: str, old: Shape | None, new: Shape) -> str:
    """A tensor in another shape. `old` is None where it is not known."""
    return tensor if old == new else f"{tensor}.reshape({braces(new)})"


def shuffled(tensor: str, permutation: Iterable[int]) -> str:
    """A tensor with its axes in another order."""
    order = list(permutation)
    return tensor if order == sorted(order) else f"{tensor}.dimShuffle({braces(order)})"


def inverse(permutation: Iterable[int]) -> list[int]:
    """The permutation that undoes one."""
    return [axis for axis, _ in sorted(enumerate(permutation), key=lambda entry: entry[1])]


def storage_order(view: View) -> list[int]:
    """A view's axes from the one with the largest stride."""
    axes = list(range(len(view.shape)))
    return axes if view.contiguous else sorted(axes, key=lambda axis: -view.strides[axis])


def without_repeats(view: View) -> View:
    """The view with size 1 on each axis that repeats its elements."""
    return view._replace(shape=tuple(n if s else 1 for n, s in zip(view.shape, view.strides, strict=True)))


def viewed(tensor: str, view: View) -> str:
    """A view of a tensor that has the shape of the view's buffer."""
    if view.broadcasts:
        return f"repeated({viewed(tensor, without_repeats(view))}, {braces(view.shape)})"
    order = storage_order(view)
    block = view.transpose(order)
    if not block.contiguous:
        return f"strided({tensor}, {view.offset}, {braces(view.shape)}, {braces(view.strides)})"
    shape = view.buffer.shape
    if not block.is_whole:
        flat = tensor if len(shape) == 1 else f"{tensor}.flatten()"
        tensor, shape = f"{flat}.slice({view.offset}, {view.offset + view.size}, 0)", (view.size,)
    return shuffled(reshaped(tensor, shape, block.shape), inverse(order))
