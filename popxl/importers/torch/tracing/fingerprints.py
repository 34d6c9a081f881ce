"""Tells whether two calls of a model compute the same thing, though their tensors hold no data."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from popxl.importers.torch.aten_ops import arguments_of, is_aten, may_draw, storage_of, written_operands

_SYMBOL = re.compile(r"\b(?:u|zuf)\d+\b")  # PyTorch numbers each value that is unknown while tracing
_OVERWRITES = ("aten::copy_", "aten::fill_", "aten::zero_")


class OpCounter(TorchDispatchMode):  # type: ignore[misc]
    """Counts in `ops_run` the ops that reach PyTorch's dispatcher."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.ops_run = 0

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops_run += is_aten(op) and op.namespace != "prim"
        return op(*args, **(kwargs or {}))


class Fingerprints(OpCounter):
    """Numbers the contents of each storage by the ops that led to them, so that equal work gets equal numbers.

    Attributes:
        repeats_draws: Whether a call has seeded a generator so as to draw some numbers again.
    """

    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[Hashable, int] = {}
        self._contents: dict[Any, int] = {}
        self._per_call: set[int] = set()  # what comes from an input or a random op, and is new in each call
        self._from_weights: set[int] = set()
        self._used: set[int] = set()  # what an op has computed with
        self._caches: dict[str, int] | None = None
        self._draws, self.repeats_draws = 0, False
        self._seeds: set[int] = set()
        self._generators: dict[int, tuple[Any, Any]] = {}

    def start_call(self, inputs: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
        """Renumber what came from the inputs and random ops of earlier calls, so that it equals nothing else."""
        for storage, number in self._contents.items():
            if number in self._per_call:
                self._contents[storage] = self._number(object())
        for name, t in (*inputs.items(), *weights.items()):
            self._contents[storage_of(t)] = self._number((name, name in inputs))
        self._per_call.update(self._contents[storage_of(t)] for t in inputs.values())
        for name, t in weights.items():
            self._from_weights.add(self._number((name, False)))
            if self._caches and name in self._caches:
                self._contents[storage_of(t)] = self._caches[name]
        self._draws = 0

    def of(self, results: Any, weights: Mapping[str, Any]) -> Hashable:
        """Equal for two calls if their results and new weights are the same function of the inputs and weights."""
        if self._caches is None:  # a weight that the first call sets to a constant, unread, is a cache
            final = {name: self._contents.get(storage_of(t)) for name, t in weights.items()}
            varying = self._per_call | self._from_weights
            self._caches = {
                name: number
                for name, number in final.items()
                if number is not None
                and number not in varying
                and self._number((name, False)) not in self._used
            }
        leaves, nesting = pytree.tree_flatten((results, dict(weights)))
        return str(nesting), tuple(map(self._key, leaves))

    def _draw_from(self, generator: Any) -> None:
        """Tracing does not advance a generator, so reseed it. If a seed repeats, the model has set it."""
        self._draws += 1
        self.repeats_draws |= generator.initial_seed() in self._seeds
        self._seeds.add(generator.initial_seed())
        with torch.utils._python_dispatch._disable_current_modes():
            self._generators.setdefault(generator._cdata, (generator, generator.get_state()))
        generator.seed()

    def restore_generators(self) -> None:
        """Leave PyTorch's generators as the first draw from each found them."""
        for generator, state in self._generators.values():
            generator.set_state(state)

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _key(self, value: Any) -> Hashable:
        if isinstance(value, FakeTensor):
            contents = self._contents.setdefault(storage_of(value), self._number(storage_of(value)))
            view = value.shape, value.stride(), value.storage_offset(), value.dtype, value.requires_grad
            return contents, self._key(view)
        if isinstance(value, torch.Tensor):
            with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
                data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return hashlib.blake2b(data).digest(), value.shape, value.dtype
        return _SYMBOL.sub(lambda symbol: f"<{self._contents.get(symbol[0])}>", repr(value))

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if not is_aten(op) or op.namespace == "prim":
            return result
        self.ops_run += 1
        operands, targets = pytree.tree_leaves((args, kwargs)), written_operands(op, args, kwargs)
        if op._schema.name in _OVERWRITES and _covers_storage(args[0]):
            operands[0] = args[0].shape, args[0].stride(), args[0].dtype
        read = {storage_of(t) for t in operands if isinstance(t, FakeTensor)}
        read.update(symbol for t in operands for symbol in _symbols(t) if symbol in self._contents)
        if is_random := may_draw(op, args, kwargs):
            self._draw_from(arguments_of(op, args, kwargs).get("generator") or torch.default_generator)
        number = self._number((op, *map(self._key, operands), is_random and self._draws))
        sources = {self._contents[storage] for storage in read}
        made = [storage_of(t) for t in pytree.tree_leaves(result) if isinstance(t, FakeTensor)]
        made = [storage for storage in (*made, *_symbols(result)) if storage not in read]
        for index, storage in enumerate([*made, *map(storage_of, targets)]):
            self._contents[storage] = self._number((number, index))
            self._used |= sources
            if is_random or not sources.isdisjoint(self._per_call):
                self._per_call.add(self._contents[storage])
            if not sources.isdisjoint(self._from_weights):
                self._from_weights.add(self._contents[storage])
        return result


def _covers_storage(t: Any) -> bool:
    return t.untyped_storage().nbytes() == t.nbytes if all(type(size) is int for size in t.shape) else False


def _symbols(value: Any) -> list[str]:
    """The symbols in a symbolic number, such as one from `item()`. Each is numbered as a storage is."""
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return _SYMBOL.findall(repr(value)) if is_symbolic else []
