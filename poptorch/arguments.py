"""Turns calls of a module's `forward` into flat lists of tensors, and flat lists back into calls and results."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from inspect import Parameter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poptorch._logging import logger
from poptorch.errors import Error, require
from poptorch.structures import Mismatch, Structure, describe

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_MISSING = Parameter.empty


class Arguments(NamedTuple):
    """A call, with every argument that can be positional in `args`."""

    args: list[Any]
    kwargs: dict[str, Any]


class Binder:
    """Binds calls to a signature. It is several times as fast as `inspect.Signature.bind`."""

    def __init__(self, forward: Any) -> None:
        try:
            parameters = list(inspect.signature(forward).parameters.values())
        except ValueError:  # a built-in function
            parameters = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        kinds = {p.kind for p in parameters}
        self.names = [p.name for p in parameters if p.kind in _POSITIONAL]
        self._defaults = [p.default for p in parameters if p.kind in _POSITIONAL]
        self._keyword_only = {p.name: p.default for p in parameters if p.kind is Parameter.KEYWORD_ONLY}
        self._places = {
            p.name: i for i, p in enumerate(parameters) if p.kind is Parameter.POSITIONAL_OR_KEYWORD
        }
        self._required = sum(default is _MISSING for default in self._defaults)
        self._takes_more = Parameter.VAR_POSITIONAL in kinds
        self._takes_any_name = Parameter.VAR_KEYWORD in kinds

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        """The call, with its defaults filled in."""
        given = len(args)
        if given > len(self.names) and not self._takes_more:
            require(
                False, f"too many arguments: forward takes {len(self.names)} {self.names}, but got {given}"
            )
        values, named = [*args, *self._defaults[given:]], self._keyword_only.copy()
        for name, value in kwargs.items():
            place = self._places.get(name)
            if place is not None:
                if place < given:
                    require(False, f"argument {name} was given both by position and by name")
                values[place] = value
            elif name in named or self._takes_any_name:
                named[name] = value
            else:
                require(False, f"{name} is not a parameter of forward, which has {[*self._places, *named]}")
        if given < self._required or self._keyword_only:
            pairs = (*zip(self.names[: self._required], values, strict=False), *named.items())
            if missing := [name for name, value in pairs if value is _MISSING]:
                raise Error(f"the call is missing forward's required argument {', '.join(missing)}")
        return Arguments(values, named)


class CompiledCall:
    """The call that an executor is compiled for.

    Attributes:
        inputs: Its tensors, by their names in the program.
        arguments: The call itself, around copies of those tensors.
    """

    def __init__(self, module: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._bind = Binder(module.forward)
        self._warned: set[str] = set()
        given = self.describe(self._bind(args, kwargs))
        for tensor in given:
            if tensor.layout is not torch.strided or tensor.device.type != "cpu":
                raise Error(
                    f"inputs must be dense CPU tensors, but one is {tensor.layout} on {tensor.device}"
                )
        copies = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in given]
        self.inputs = {f"input/{i}" if i else "input": tensor for i, tensor in enumerate(copies)}
        self.arguments = self._built(copies)
        self._form = len(args), set(kwargs)
        self._result: Structure

    def describe(self, bound: Arguments) -> list[Tensor]:
        """Make these the arguments that later calls must match, and return their tensors."""
        names, tensors = self._bind.names, list[Tensor]()
        self._args = [
            describe(value, names[i] if i < len(names) else f"number {i}", tensors)
            for i, value in enumerate(bound.args)
        ]
        self._kwargs = {name: describe(value, name, tensors) for name, value in bound.kwargs.items()}
        return tensors

    def trace(self, module: torch.nn.Module, tensors: list[Tensor]) -> list[Tensor]:
        """Call the module on placeholders. It returns the tensors of the result, and remembers the rest."""
        # A decorator may look for an argument by name, or fill in a default, so it gets the call as it was made.
        args, kwargs = (
            self.as_made(tensors) if hasattr(module.forward, "__wrapped__") else self._built(tensors)
        )
        found: list[Tensor] = []
        self._result = describe(module(*args, **kwargs), "result", found, enclosing=())
        return found

    def as_made(self, tensors: list[Tensor] | None = None) -> Arguments:
        """The call with the keywords that it was given. Of the defaults, it has only those that are inputs."""
        args, kwargs = self._built(list(self.inputs.values()) if tensors is None else tensors)
        count, names = self._form
        kwargs |= dict(list(zip(self._bind.names, args, strict=False))[count:])
        return Arguments(args[:count], {k: v for k, v in kwargs.items() if k in names or _holds_tensors(v)})

    def tensors_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors of a later call, which must match this one."""
        args, kwargs = self._bind(args, kwargs)
        tensors: list[Tensor] = []
        try:
            if len(args) != len(self._args):
                named = len(self._bind.names)
                raise Mismatch("*args", "length", len(self._args) - named, len(args) - named)
            for structure, value in zip(self._args, args, strict=True):
                structure.collect(value, tensors)
            if kwargs.keys() != self._kwargs.keys():
                raise Mismatch("**kwargs", "set of keys", list(self._kwargs), list(kwargs))
            for name, structure in self._kwargs.items():
                structure.collect(kwargs[name], tensors)
        except Mismatch as mismatch:
            raise Error(
                f"{mismatch}. An executor is compiled for one kind of call: make another, or destroy() this one first"
            ) from None
        return tensors

    def plain(self, tensor: Tensor) -> Tensor:
        """An input as the program takes it, in the same memory."""
        if not tensor.is_contiguous():
            self._warn_once("an input tensor is not contiguous, so each call has to copy it")
        if tensor.requires_grad:
            self._warn_once("an input tensor has requires_grad=True. It is detached, and gets no gradient")
        return tensor.detach()

    def result(self, tensors: list[Tensor]) -> Any:
        """What `forward` returned, around a run's tensors."""
        for tensor in tensors:
            vars(tensor).update(_RESULT_ATTRIBUTES)
        return self._result.build(iter(tensors))

    def _built(self, tensors: list[Tensor]) -> Arguments:
        remaining = iter(tensors)
        args = [structure.build(remaining) for structure in self._args]
        return Arguments(args, {name: structure.build(remaining) for name, structure in self._kwargs.items()})

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)


def _holds_tensors(value: Any) -> bool:
    tensors: list[Tensor] = []
    describe(value, "", tensors)
    return bool(tensors)


def _refuse_backward(*args: Any, **kwargs: Any) -> None:
    raise Error(
        "backward() cannot be called on an executor's result: a training call includes the backward pass"
    )


# These are set on the instance, so that a result is a plain Tensor. The second keeps both out of pickles.
_RESULT_ATTRIBUTES = {"backward": _refuse_backward, "__getstate__": dict}
