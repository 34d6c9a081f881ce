"""The faults of a convolution, a pool or a Pad for which the Builder raises at once, as PopART's does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnx import AttributeProto

from popxl.errors import CoreError

_CONVOLUTIONS = {"Conv": 1, "ConvTranspose": 1, "ConvInteger": 1, "QLinearConv": 3}  # where the weights are
_POOLS = ("AveragePool", "MaxPool", "LpPool", "MaxUnpool")
_PER_AXIS = {"pads": 2, "strides": 1, "dilations": 1, "kernel_shape": 1}


def check_window(
    op_type: str, shapes: Sequence[Sequence[int] | None], attributes: Iterable[AttributeProto]
) -> None:
    """Refuse lists that do not suit the inputs' shapes, of which those that are not known are None."""
    if not shapes or op_type not in (*_CONVOLUTIONS, *_POOLS, "Pad"):
        return
    lists = {each.name: list(each.ints) for each in attributes if each.name in _PER_AXIS and each.ints}
    position = _CONVOLUTIONS.get(op_type, len(shapes))
    weights, kernel = shapes[position] if position < len(shapes) else None, lists.get("kernel_shape")
    if weights is not None and kernel and kernel != list(weights[2:]):
        raise CoreError(
            f"{op_type} has the kernel_shape {kernel}, but its weights have the shape {list(weights)}"
        )
    if (shape := weights if shapes[0] is None else shapes[0]) is not None:
        axes = len(shape if op_type == "Pad" else shape[2:])
        for name, values in lists.items():
            if len(values) != _PER_AXIS[name] * axes:
                raise CoreError(
                    f"{op_type} acts on {axes} axes, so its {name} must have {_PER_AXIS[name] * axes} values, "
                    f"not {values}"
                )
