"""Plain CPU tensors that `forward` reaches, such as attributes that are not buffers. They are constants."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from poptorch._logging import logger
from poptorch.errors import Error
from poptorch.tracing.types import narrowed_dtype
from popxl.extending import SourceLine, user_line
from popxl.importers.torch.aten_ops import storage_of

_IN_PLACE = re.compile(r".*[^_]_|__(setitem|i(add|sub|mul|(true|floor)?div|mod|pow|and|x?or|[lr]shift))__")


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """A block that runs eagerly, on real tensors, in the middle of a trace."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        yield


def written_operand(function: Any, args: Any, kwargs: Any) -> Any:
    """The argument that a torch function overwrites, or None."""
    is_in_place = (
        _IN_PLACE.fullmatch(getattr(function, "__name__", ""))
        or function == torch._C.TensorBase.data.__set__
        or kwargs.get("inplace")
    )
    return args[0] if is_in_place and args else kwargs.get("out")


class HostTensors:
    """Runs on the host what involves only such tensors, and gives the trace the value that each has at its use."""

    def __init__(self, weights: Collection[Any]) -> None:
        self._weights = set(weights)
        self._temporary: dict[Any, Any] = {}  # by storage, each tensor that `run` made
        self._moved: dict[Any, Any] = {}  # by storage, a traced copy that has taken the place of one of those
        self._constants: dict[Any, Any] = {}
        self._read: set[Any] = set()
        self._warned: set[SourceLine] = set()
        self._overwritten: list[tuple[Any, Any]] = []

    def has(self, t: Any) -> bool:
        """Whether a tensor is on the host."""
        if isinstance(t, FakeTensor) or torch._C._functorch.is_functorch_wrapped_tensor(t):
            return False
        with torch._C.DisableTorchFunction():
            return t not in self._weights and t._base not in self._weights

    def current(self, t: Any) -> Any:
        """A tensor, or what has taken its place."""
        if not self._moved or not self.has(t) or (moved := self._moved.get(storage_of(t))) is None:
            return t
        return moved if t is self._temporary[storage_of(t)] else t._view_func_unsafe(moved)

    def run(self, function: Any, args: Any, kwargs: Any, operands: list[Any]) -> Any:
        """Call a function eagerly. If it draws random numbers it must be traced, and the result is NotImplemented."""
        target = written_operand(function, args, kwargs)
        self._read.update(operands)
        with untraced():
            is_lasting = isinstance(target, torch.Tensor) and storage_of(target) not in self._temporary
            before, generator = target.clone() if is_lasting else None, torch.get_rng_state()
            result = function(*args, **kwargs)
            if not is_lasting and not torch.equal(generator, torch.get_rng_state()):
                torch.set_rng_state(generator)
                return NotImplemented
            known = set(map(storage_of, operands))
            for t in result if isinstance(result, tuple | list) else [result]:
                if isinstance(t, torch.Tensor) and storage_of(t) not in known:
                    self._temporary.setdefault(storage_of(t), t)
        if target is not None:
            self._constants.clear()
        if is_lasting:
            self._overwritten.append((target, before))
        if is_lasting and user_line() not in self._warned:
            self._warned.add(user_line())
            logger.warning(
                "the write at %s happens once, at compilation, since that tensor is neither a buffer nor a "
                "parameter. To write it at each call, use register_buffer",
                user_line(),
            )
        return result

    def move(self, t: Any) -> None:
        """Let traced ops overwrite a tensor."""
        if (whole := self._temporary.get(storage_of(t))) is None:
            raise Error(
                "this writes a computed value to a tensor that is neither a buffer nor a parameter, and so is a "
                "constant. Use register_buffer"
            )
        self._moved[storage_of(t)] = self.constant(whole).clone()

    def constant(self, t: Any) -> Any:
        """A tensor for a traced op to read. One on the host is copied, as it may change before it is converted."""
        if not self.has(t):
            return t
        self._read.add(t)
        if t not in self._constants:
            with untraced():
                if t.is_meta:
                    raise Error(
                        "a tensor on the meta device has no data, so it must be a parameter or a buffer"
                    )
                self._constants[t] = t.detach().to(narrowed_dtype(t.dtype), copy=True)
        return self._constants[t]

    def warn_of_rebinding(self, replaced: Iterable[tuple[str, Any]]) -> None:
        """Given the name and first value of what `forward` assigned to, warn where that looks like state."""
        if names := [name for name, t in replaced if isinstance(t, torch.Tensor) and t in self._read]:
            logger.warning(
                "`forward` reads and assigns %s, but each call will read the value from before compilation. To keep "
                "state between calls, use register_buffer, and write it in place",
                ", ".join(names),
            )

    def undo_writes(self) -> None:
        """Give the tensors that `forward` overwrote their first values again."""
        with torch.no_grad():
            for t, before in reversed(self._overwritten):
                t.copy_(before)
