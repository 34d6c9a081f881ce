"""Identities and blocks that tell the compiler how to spend memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

import popxl
from poptorch._logging import logger
from poptorch.enums import MultiConvPlanType
from poptorch.errors import Error, require
from poptorch.ops.checks import check_tensors
from poptorch.tracing import state
from popxl import Op, Tensor, editing, ops
from popxl.extending import reachable, user_line
from popxl_addons.trainer.micro_batch import CHECKPOINT_TAG

_PROPORTION = "available_memory_proportion"
_PARTIALS = {torch.float16: popxl.float16, torch.float32: popxl.float32}
_CONVOLUTIONS = {
    torch.convolution,
    *(getattr(torch, f"{name}{rank}d") for name in ("conv", "conv_transpose") for rank in (1, 2, 3)),
}


def _identity(t: Any, build: Callable[[Tensor], Tensor]) -> Any:
    return state.built(build, [t])[0] if state.is_tracing() else t


def nop(tensor: Any) -> Any:
    """An identity that stays an op of the block that it is in."""
    check_tensors("nop", tensor=tensor)
    return _identity(tensor, ops.identity)


def _checkpoint(t: Tensor) -> Tensor:
    with editing.tagging(CHECKPOINT_TAG, True):
        return ops.identity(t)


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Mark values that the backward pass keeps, and recomputes the later ones from.

    Each argument is a tensor, or a list or tuple of them. One is returned in its own form, and several as a tuple.
    """

    def marked(value: Any, may_nest: bool = True) -> Any:
        if isinstance(value, list | tuple) and may_nest:
            return getattr(value, "_make", type(value))([marked(item, False) for item in value])
        if not isinstance(value, torch.Tensor):
            raise ValueError(
                f"poptorch.recomputationCheckpoint takes tensors, or lists or tuples of them, not {value!r}"
            )
        return _identity(value, _checkpoint)

    results = tuple(map(marked, tensors))
    return results[0] if len(results) == 1 else results


def _planned_ops(t: Tensor) -> list[Op]:
    """The products, convolutions or lookups of the layer that made `t`, through any ops that keep its size."""

    def sources(op: Op) -> list[Op]:
        operands = () if _PROPORTION in op.attributes else op.inputs
        size = op.outputs[0].nelms
        return [
            x.producer for x in operands if x.producer and (x.nelms == size or x.producer.source == op.source)
        ]

    reached = reachable([t.producer] if t.producer else [], sources)
    found = editing.in_order(op for op in reached if _PROPORTION in op.attributes)
    own = [op for op in found if (op.source, op.name_scopes) == (found[-1].source, found[-1].name_scopes)]
    return [op for op in own if op.attributes[_PROPORTION] is None] or own


def set_available_memory(tensor: Any, available_memory_proportion: float) -> Any:
    """Set the share of tile memory that the product, convolution or lookup that made `tensor` may use. Returns it."""
    check_tensors("set_available_memory", tensor=tensor)
    proportion, line = available_memory_proportion, user_line()
    if not isinstance(proportion, int | float) or not 0 <= proportion <= 1:
        raise Error(f"an available memory proportion must be a number from 0 to 1, not {proportion!r}")

    def build(t: Tensor) -> Tensor:
        if not (planned := _planned_ops(t)):
            logger.warning(
                "set_available_memory at %s has no effect: no product, convolution or lookup made its tensor",
                line,
            )
        for op in planned:
            editing.set_hint(op, _PROPORTION, proportion)
        return t

    return _identity(tensor, build)


class Attribute:
    """A block that gives its ops attributes for PopART, such as `Attribute(name={"key": "value"})`. It is inert."""

    def __init__(self, **kwargs: Any) -> None:
        self.attributes = kwargs

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


class _Convolutions(TorchFunctionMode):  # type: ignore[misc]
    """Counts the convolutions of a `MultiConv` block, and gives each its settings."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.settings, self.count = settings, 0

    def _own(self, name: str) -> Any:
        value = self.settings.get(name)
        return next(iter(value[self.count :]), None) if isinstance(value, list) else value

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in _CONVOLUTIONS:
            return result
        proportion, partials = self._own("availableMemoryProportions"), self._own("partialsTypes")
        self.count += 1

        def build(t: Tensor) -> Tensor:
            for op in _planned_ops(t)[-1:]:
                editing.set_hint(op, _PROPORTION, proportion)
                editing.set_partials_type(op, _PARTIALS.get(partials))
            return t

        return result if proportion is None and partials is None else _identity(result, build)


class MultiConv:
    """A block of independent convolutions. They run, and are priced, one after the other.

    A setter with a plural name takes one value for all, or a list with one for each convolution in order.
    """

    def __init__(self) -> None:
        self._settings: dict[str, Any] = {}

    def _set_each(
        self, name: str, value: Any, is_valid: Callable[[Any], bool], what: str, error: type[Exception]
    ) -> MultiConv:
        is_list = isinstance(value, list | tuple)
        if value is not None and not all(map(is_valid, value if is_list else [value])):
            raise error(f"MultiConv.{name} takes {what}, or a list of them, not {value!r}")
        self._settings[name] = list(value) if is_list else value
        return self

    def availableMemoryProportions(self, value: Any) -> MultiConv:
        """Set the share of tile memory that each convolution may use."""

        def is_valid(share: Any) -> bool:
            return isinstance(share, int | float) and 0 <= share <= 1

        what = "a number from 0 to 1"
        return self._set_each("availableMemoryProportions", value, is_valid, what, AssertionError)

    def partialsTypes(self, value: Any) -> MultiConv:
        """Set what each float16 convolution adds up in."""
        what = "torch.float or torch.half"
        return self._set_each("partialsTypes", value, list(_PARTIALS).__contains__, what, ValueError)

    def enableConvDithering(self, value: Any) -> MultiConv:
        """Inert: it steers Poplar's choice of tiles."""
        return self._set_each("enableConvDithering", value, bool.__instancecheck__, "a bool", ValueError)

    def planType(self, value: MultiConvPlanType | None) -> MultiConv:
        """Inert: it steers Poplar's planner."""
        require(
            isinstance(value, MultiConvPlanType | None), f"planType needs a MultiConvPlanType, not {value!r}"
        )
        return self

    def perConvReservedTiles(self, value: int) -> MultiConv:
        """Inert: it steers Poplar's planner."""
        require(isinstance(value, int), f"perConvReservedTiles needs an integer, not {value!r}")
        return self

    def cycleBackOff(self, value: float) -> MultiConv:
        """Inert: it steers Poplar's planner."""
        require(isinstance(value, float), f"cycleBackOff needs a float, not {value!r}")
        return self

    def __enter__(self) -> MultiConv:
        if trace := state.current():
            scratch = trace.scratch
            if MultiConv in scratch:
                raise Error("a poptorch.MultiConv block cannot be inside another")
            scratch[MultiConv] = _Convolutions(dict(self._settings)).__enter__()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if not (trace := state.current()):
            return
        found = trace.scratch.pop(MultiConv)
        found.__exit__(None, None, None)
        if kind is None and not found.count:
            raise Error("a poptorch.MultiConv block must have a convolution")
        for name, value in found.settings.items():
            if kind is None and isinstance(value, list) and len(value) not in (0, found.count):
                raise Error(f"MultiConv.{name} has {len(value)} values for {found.count} convolutions")
