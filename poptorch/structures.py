"""Takes the tensors out of a nested value, checks later values against it, and rebuilds it around other tensors."""

from __future__ import annotations

import abc
import copy
import reprlib
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from poptorch.constants import attributes_of, is_same, snapshot
from poptorch.errors import Error

__all__ = ["ICustomArgParser", "registerCustomArgParser"]


class ICustomArgParser(abc.ABC):
    """Tells an executor where the tensors of a type of your own are."""

    @abc.abstractmethod
    def yieldTensors(self, struct: Any) -> Iterable[Tensor]:
        """Yield the tensors of `struct`, always in the same order."""

    @abc.abstractmethod
    def reconstruct(self, original_structure: Any, tensor_iterator: Iterator[Tensor]) -> Any:
        """Build an object like `original_structure`, taking its tensors from the iterator in that order."""


_parsers: dict[type, ICustomArgParser] = {}


def registerCustomArgParser(arg_data_type: type, arg_parser: ICustomArgParser | None) -> None:
    """Let arguments and results of a type, and of its subclasses, hold tensors. `None` removes the parser."""
    if not isinstance(arg_data_type, type):
        raise Error(f"a parser is registered for a type, not for {arg_data_type!r}")
    if arg_parser is None:
        _parsers.pop(arg_data_type, None)
    elif isinstance(arg_parser, ICustomArgParser):
        _parsers[arg_data_type] = arg_parser
    else:
        raise Error(f"the parser must be an instance of poptorch.ICustomArgParser, not {arg_parser!r}")


class Mismatch(Exception):
    """A value differs from the one that was described."""

    def __init__(self, path: str, aspect: str, expected: object, found: object, hint: str = "") -> None:
        super().__init__(
            f"the {aspect} of argument {path} was {expected} at compilation, but is {found} in this call{hint}"
        )


class Structure(abc.ABC):
    """What a value is made of, apart from the contents of its tensors."""

    def __init__(self, value: Any, path: str) -> None:
        self.kind, self.path = type(value), path

    @abc.abstractmethod
    def collect(self, value: Any, tensors: list[Tensor]) -> None:
        """Append the tensors of a like value, or raise `Mismatch`."""

    @abc.abstractmethod
    def build(self, tensors: Iterator[Tensor]) -> Any:
        """A like value that holds the next tensors."""

    def _wrong_type(self, value: Any) -> Mismatch:
        return Mismatch(self.path, "type", self.kind.__name__, type(value).__name__)


def describe(
    value: Any, path: str, tensors: list[Tensor], enclosing: tuple[int, ...] | None = None
) -> Structure:
    """The structure of a value, whose tensors are appended to `tensors`.

    Results pass `enclosing`, the ids of the objects around this one. The tensors in any object's attributes then
    count too, since they would otherwise stay the placeholders of the trace.
    """
    if isinstance(value, Tensor):
        tensors.append(value)
        return _Tensor(value, path)
    if enclosing is not None:
        if id(value) in enclosing:
            return _Constant(value, path)
        enclosing = (*enclosing, id(value))
    if parser := next((_parsers[kind] for kind in type(value).__mro__ if kind in _parsers), None):
        return _Parsed(value, path, tensors, parser)
    if isinstance(value, tuple | list):
        return _Sequence(
            value, path, [describe(v, f"{path}[{i}]", tensors, enclosing) for i, v in enumerate(value)]
        )
    if isinstance(value, dict):
        return _Dict(
            value, path, {k: describe(v, f"{path}[{k!r}]", tensors, enclosing) for k, v in value.items()}
        )
    if enclosing is not None:
        count = len(tensors)
        fields = {k: describe(v, f"{path}.{k}", tensors, enclosing) for k, v in attributes_of(value).items()}
        if len(tensors) > count:
            return _Object(value, path, fields)
    return _Constant(value, path)


class _Tensor(Structure):
    def __init__(self, value: Tensor, path: str) -> None:
        self.kind, self.path, self.shape, self.dtype = Tensor, path, value.shape, value.dtype

    def collect(self, value: Any, tensors: list[Tensor]) -> None:
        if not isinstance(value, Tensor):
            raise self._wrong_type(value)
        if value.shape != self.shape:
            raise Mismatch(self.path, "shape", self.shape, value.shape)
        if value.dtype is not self.dtype:
            raise Mismatch(self.path, "dtype", self.dtype, value.dtype)
        tensors.append(value)

    def build(self, tensors: Iterator[Tensor]) -> Tensor:
        return next(tensors)


class _Constant(Structure):
    def __init__(self, value: Any, path: str) -> None:
        super().__init__(value, path)
        self.value, self.snapshot, self.text = value, snapshot(value), reprlib.repr(value)

    def collect(self, value: Any, tensors: list[Tensor]) -> None:
        if value is self.snapshot:
            return
        if type(value) is not self.kind:
            found = f"{type(value).__name__} ({reprlib.repr(value)})"
            raise Mismatch(self.path, "type", f"{self.kind.__name__} ({self.text})", found)
        if not is_same(snapshot(value), self.snapshot):
            held: list[Tensor] = []
            describe(value, "", held, enclosing=())
            hint = ". To make its tensors inputs, see registerCustomArgParser" if held else ""
            raise Mismatch(self.path, "value", self.text, reprlib.repr(value), hint)

    def build(self, tensors: Iterator[Tensor]) -> Any:
        return self.value


class _Sequence(Structure):
    def __init__(self, value: Any, path: str, items: list[Structure]) -> None:
        super().__init__(value, path)
        self.items, self.attributes = items, dict(getattr(value, "__dict__", {}))

    def collect(self, value: Any, tensors: list[Tensor]) -> None:
        if type(value) is not self.kind:
            raise self._wrong_type(value)
        if len(value) != len(self.items):
            raise Mismatch(self.path, "length", len(self.items), len(value))
        for item, element in zip(self.items, value, strict=True):
            item.collect(element, tensors)

    def build(self, tensors: Iterator[Tensor]) -> Any:
        kind: Any = self.kind
        items = [item.build(tensors) for item in self.items]
        if kind is tuple or kind is list or kind is torch.Size or hasattr(kind, "n_sequence_fields"):
            return kind(items)
        if issubclass(kind, tuple):  # a subclass's constructor may take anything
            built: Any = tuple.__new__(kind, items)
        else:
            built = list.__new__(kind)
            list.extend(built, items)
        if self.attributes:
            vars(built).update(self.attributes)
        return built


class _Dict(Structure):
    def __init__(self, value: Any, path: str, items: dict[Any, Structure]) -> None:
        super().__init__(value, path)
        self.items = items
        self.base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
        self.factory = value.default_factory if isinstance(value, defaultdict) else None
        attributes = getattr(value, "__dict__", {})
        self.is_own_namespace = attributes is value
        # Hugging Face's outputs hold each item as an attribute too.
        self.mirrored = [name for name in attributes if name in items]
        self.attributes = {name: v for name, v in attributes.items() if name not in items}

    def collect(self, value: Any, tensors: list[Tensor]) -> None:
        if type(value) is not self.kind:
            raise self._wrong_type(value)
        if value.keys() != self.items.keys():
            raise Mismatch(self.path, "set of keys", list(self.items), list(value))
        for key, item in self.items.items():
            item.collect(value[key], tensors)

    def build(self, tensors: Iterator[Tensor]) -> Any:
        items = {key: item.build(tensors) for key, item in self.items.items()}
        if self.kind is dict:
            return items
        built = self.base.__new__(self.kind)
        for key, element in items.items():
            self.base.__setitem__(built, key, element)
        if self.factory is not None:
            built.default_factory = self.factory
        if self.is_own_namespace:
            object.__setattr__(built, "__dict__", built)
        elif self.mirrored or self.attributes:
            vars(built).update(self.attributes, **{name: items[name] for name in self.mirrored})
        return built


class _Parsed(Structure):
    def __init__(self, value: Any, path: str, tensors: list[Tensor], parser: ICustomArgParser) -> None:
        super().__init__(value, path)
        self.original, self.parser = value, parser
        self.items = [
            describe(tensor, f"{path} (its tensor {i})", tensors)
            for i, tensor in enumerate(parser.yieldTensors(value))
        ]

    def collect(self, value: Any, tensors: list[Tensor]) -> None:
        if type(value) is not self.kind:
            raise self._wrong_type(value)
        found = list(self.parser.yieldTensors(value))
        if len(found) != len(self.items):
            raise Mismatch(self.path, "number of tensors", len(self.items), len(found))
        for item, element in zip(self.items, found, strict=True):
            item.collect(element, tensors)

    def build(self, tensors: Iterator[Tensor]) -> Any:
        return self.parser.reconstruct(self.original, iter([item.build(tensors) for item in self.items]))


class _Object(Structure):
    """A result such as a dataclass or a cache of keys and values."""

    def __init__(self, value: Any, path: str, fields: dict[str, Structure]) -> None:
        super().__init__(value, path)
        self.original, self.fields = value, fields

    def collect(self, value: Any, tensors: list[Tensor]) -> None:
        for name, field in self.fields.items():
            field.collect(getattr(value, name), tensors)

    def build(self, tensors: Iterator[Tensor]) -> Any:
        built = copy.copy(self.original)
        for name, field in self.fields.items():
            object.__setattr__(built, name, field.build(tensors))
        return built
