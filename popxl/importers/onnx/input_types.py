"""Resolves the shape of each of a model's inputs."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx

from popxl.errors import ModelImportError

Shape = tuple[int, ...]
Declared = list[int | str | None]


class InputType(NamedTuple):
    """An input's ONNX element type, and its shape: a list for a sequence, and None while it is unresolved."""

    element_type: int
    shape: Shape | list[Shape] | None
    declared: Declared | None

    def describe(self) -> str:
        """The declared shape, with `?` for a dimension that has no name."""
        if self.declared is None:
            return "of unknown rank"
        return f"[{', '.join('?' if size is None else str(size) for size in self.declared)}]"


def input_types(
    declared: Mapping[str, onnx.TypeProto], given: Mapping[str, Any] | None
) -> dict[str, InputType]:
    """The inputs' types, given shapes for some inputs and sizes for some named dimensions."""
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"input_shapes must be a dict by name, not {type(given).__name__}")
    parts = {name: _tensor_part(name, kind) for name, kind in declared.items()}
    dims = {name: _declared_shape(tensor) for name, (tensor, _) in parts.items()}
    symbols = {size for sizes in dims.values() for size in sizes or () if isinstance(size, str)}
    shapes: dict[str, Shape | list[Shape]] = {}
    sizes: dict[str, int] = {}
    for name, value in (given or {}).items():
        if name in symbols and isinstance(value, numbers.Integral):
            (sizes[name],) = _as_shape(name, [value], None)
        elif name not in parts:
            raise ModelImportError(
                f"input_shapes names {name!r}, but the inputs are {list(parts)}"
                + (f" and their dimensions are {sorted(symbols)}" if symbols else "")
            )
        elif parts[name][1]:
            shapes[name] = [_as_shape(name, item, None) for item in value]
        else:
            shapes[name] = _as_shape(name, value, dims[name])
    implied = _implied_sizes(shapes, dims) | sizes
    for name, listed in dims.items():
        resolved = [implied.get(size) if isinstance(size, str) else size for size in listed or ()]
        if name not in shapes and listed is not None and None not in resolved and not parts[name][1]:
            shapes[name] = tuple(size for size in resolved if size is not None)
    return {name: InputType(parts[name][0].elem_type, shapes.get(name), dims[name]) for name in parts}


def check_resolved(types: Mapping[str, InputType]) -> None:
    """Raise an error that names each input whose shape is not known."""
    if unresolved := {name: kind for name, kind in types.items() if kind.shape is None}:
        listed = ", ".join(f"{name!r} {kind.describe()}" for name, kind in unresolved.items())
        name, kind = next(iter(unresolved.items()))
        example = tuple(size if isinstance(size, int) else 1 for size in kind.declared or (1,))
        raise ModelImportError(
            f"shapes must be known at import, but these inputs have unresolved dimensions: {listed}. Give the "
            f"shapes of the inputs, as in input_shapes={{{name!r}: {example}}}, or the sizes of named dimensions"
        )


def constant_shape(name: str, shape: Shape, declared: Declared | None) -> Shape:
    """The shape of a value from `constants`, which must be the declared one. A number will do for one element."""
    if declared is None or _fits(shape, declared):
        return shape
    if not shape and all(size == 1 for size in declared):
        return (1,) * len(declared)
    expected = InputType(0, None, declared).describe()
    raise ModelImportError(f"constants[{name!r}] has the shape {shape}, but the model declares {expected}")


def _tensor_part(name: str, kind: onnx.TypeProto) -> tuple[onnx.TypeProto.Tensor, bool]:
    """The type of an input's tensors, and whether it is a sequence of them."""
    if kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    is_sequence = kind.HasField("sequence_type")
    item = kind.sequence_type.elem_type if is_sequence else kind
    if not item.HasField("tensor_type"):
        raise ModelImportError(f"the input {name!r} is neither a tensor nor a sequence of tensors")
    return item.tensor_type, is_sequence


def _declared_shape(tensor: onnx.TypeProto.Tensor) -> Declared | None:
    if not tensor.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]


def _as_shape(name: str, value: Any, declared: Declared | None) -> Shape:
    try:
        shape = tuple(map(operator.index, getattr(value, "shape", value)))
    except TypeError:
        raise TypeError(f"input_shapes[{name!r}] must be a shape or have one, but is {value!r}") from None
    if min(shape, default=0) < 0:
        raise ModelImportError(f"input_shapes[{name!r}] is {shape}, but sizes cannot be negative")
    if declared is not None and not _fits(shape, declared):
        expected = InputType(0, None, declared).describe()
        raise ModelImportError(f"input_shapes[{name!r}] is {shape}, but the model declares {expected}")
    return shape


def _fits(shape: Shape, declared: Sequence[int | str | None]) -> bool:
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(a == b for a, b in pairs if isinstance(b, int))


def _implied_sizes(shapes: Mapping[str, Any], dims: Mapping[str, Declared | None]) -> dict[str, int]:
    """The named dimensions on which the given shapes agree. Exporters do reuse a name for different sizes."""
    seen: dict[str, set[int]] = {}
    for name, shape in shapes.items():
        for symbol, size in zip(dims[name] or (), shape if isinstance(shape, tuple) else (), strict=False):
            if isinstance(symbol, str):
                seen.setdefault(symbol, set()).add(size)
    return {symbol: min(sizes) for symbol, sizes in seen.items() if len(sizes) == 1}
