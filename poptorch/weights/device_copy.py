"""Decides when weights move between a module and its executors.

At most one executor is ahead of the host for any tensor: before another that shares the tensor does anything, the
first brings its training back, and the second takes it from the host.
"""

from __future__ import annotations

import contextlib
import operator
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from poptorch._logging import logger
from poptorch.weights.stale import Slot, Watch, slots_of
from poptorch.weights.wrapping import is_suspended, set_suspended
from popxl.extending import interrupts_held, plain_array, progress_of, release_pages

if TYPE_CHECKING:
    from poptorch.lowering import Program

_CHECKED_PER_CALL = 64  # weights that an inference call looks at for edits, so that its cost has a bound

_ahead: weakref.WeakSet[DeviceCopy] = weakref.WeakSet()
_trained_at: Any = WeakIdKeyDictionary()
_version_of = operator.attrgetter("_version")


def bring_back(module: torch.nn.Module, besides: DeviceCopy | None = None) -> None:
    """Give a module whatever training of its weights any executor has yet to bring back."""
    if others := [other for other in list(_ahead) if other is not besides]:
        tensors = {id(slot.tensor) for slot in slots_of(module).values()}
        for other in others:
            if any(id(slot.tensor) in tensors for slot in other.slots.values()):
                other.fetch_if_ahead()


def suspend(module: Any, suspends: bool) -> None:
    """Stop or resume the implicit copies to a module, if it is under training."""
    set_suspended(module, suspends)
    for copy in list(_ahead):
        copy.renew_watch()


@contextlib.contextmanager
def direct_access() -> Iterator[None]:
    """Touching a weight in here is not a use, and is never traced: a collection may come in the middle of a trace."""
    with interrupts_held(), _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


class DeviceCopy:
    """One program's copy of a module's weights.

    Attributes:
        slots: Where the module holds each.
        is_ahead: Whether it has training that the module lacks.
        lock: Held through a run or a fetch, so that another thread may read the weights at any time.
    """

    _clock: ClassVar[int] = 0  # advances whenever a copy gets ahead or is brought back

    def __init__(
        self,
        module: torch.nn.Module,
        program: Program,
        is_training: bool,
        request_fetch: Callable[[], object],
    ) -> None:
        self._module, self._program, self._is_training = module, program, is_training
        self._request_fetch = request_fetch
        self.slots: dict[str, Slot] = {}
        self.lock = threading.RLock()
        self.is_ahead = self._is_fetching = self._has_warned = False
        self._seen = 0  # the clock when this last had all the training there was
        self._versions: dict[
            str, tuple[Slot, int]
        ] = {}  # the weights as they were when they matched this copy
        self._checks: list[tuple[list[Any], ...]] = []
        this = weakref.ref(self)
        self._watch = Watch(lambda: (copy := this()) and copy.fetch_if_ahead())

    def attach(self) -> None:
        """Attach the program, with the module's weights."""
        bring_back(self._module)
        with direct_access():
            self._find_slots()
            self._program.attach()
            try:
                self._send(
                    [name for name, s in self.slots.items() if s.tensor is not self._program.weights[name]]
                )
            except BaseException:
                self._program.detach()
                raise
            self._record(self.slots)
            self._seen = DeviceCopy._clock

    def send(self, names: Collection[str] | None = None) -> None:
        """Upload some of the module's weights, or all, which gives up the training that was not brought back."""
        self._take_newer()
        with direct_access():
            self._find_slots()
            self._send(self.slots if names is None else names)
            if names is None:
                if self._is_training:  # other executors follow a trainer's weights, however it came by them
                    DeviceCopy._clock += 1
                    for slot in self.slots.values():
                        _trained_at[slot.tensor] = DeviceCopy._clock
                self._catch_up()

    def fetch(self) -> None:
        """Overwrite the module's weights, in place."""
        self._take_newer()
        with self.lock, direct_access():
            self.recover()
            values, changing = self._program.read_weights(), set(self._program.changing)
            DeviceCopy._clock += 1
            for name, value in values.items():
                tensor = self.slots[name].tensor
                if tensor.shape != value.shape:  # the user may have put a layer of another size in its place
                    tensor = self._program.weights[name]
                _overwrite(tensor, value, self.is_ahead and name in changing)
                release_pages(plain_array(value))
                if self.is_ahead:
                    _trained_at[tensor] = DeviceCopy._clock
            self._record(self.slots)
            self._catch_up()

    def fetch_if_ahead(self) -> bool:
        """Make an implicit copy if one is due, and say whether it was."""
        with self.lock:
            if not self.is_ahead or self._is_fetching:
                return False
            try:
                self._is_fetching = True
                self._request_fetch()
            finally:
                self._is_fetching = False
            return True

    def before_run(self) -> None:
        """Take other executors' training, and look for edits on the host."""
        if self._seen != DeviceCopy._clock:
            self._take_newer()
        if not self.is_ahead:
            # Training comes here once for each fetch, and so can afford to look at all.
            for _ in self._checks if self._is_training else self._checks[:1]:
                if not self._has_warned:
                    self._look_for_edits()
            self.after_run()  # already, since an interrupt may come between the run's end and the next line

    def after_run(self) -> None:
        """Record that the module's weights may be stale."""
        if self._is_training and not self.is_ahead:
            with direct_access():
                self._find_slots()
                self.is_ahead = True
                _ahead.add(self)
                self._seen = DeviceCopy._clock = DeviceCopy._clock + 1
                if not is_suspended(self._module):
                    self._watch.start(self._module)

    def recover(self) -> None:
        """After a run that failed and could not be undone, go on from what it left. Earlier training is in that."""
        session = self._program.session
        if (fault := progress_of(session).fault) is not None:
            logger.warning("%s. The weights, buffers and optimiser state stay as that call left them", fault)
            session.weights_to_host(accept_partial=True)

    def renew_watch(self) -> None:
        """Watch the weights that the module has now, unless its implicit copies are suspended."""
        with direct_access():
            self._watch.stop()
            if self.is_ahead and not is_suspended(self._module):
                self._find_slots()
                self._watch.start(self._module)

    def _catch_up(self) -> None:
        self._watch.stop()
        _ahead.discard(self)
        self.is_ahead, self._seen = False, DeviceCopy._clock

    def _take_newer(self) -> None:
        if self._seen == DeviceCopy._clock:
            return
        bring_back(self._module, besides=self)
        with direct_access():
            self._find_slots()
            self._send(
                [name for name, slot in self.slots.items() if _trained_at.get(slot.tensor, 0) > self._seen]
            )
            self._seen = DeviceCopy._clock

    def _find_slots(self) -> None:
        """Go by name, since the user may have put other tensors or submodules in the module."""
        found = slots_of(self._module)
        self.slots = {
            name: found.get(name) or Slot({name: tensor}, name, tensor)
            for name, tensor in self._program.weights.items()
        }

    def _send(self, names: Collection[str]) -> None:
        if names:
            self._program.write_weights({name: self.slots[name].tensor for name in names})
            self._record(names)

    def _record(self, names: Collection[str]) -> None:
        slots = {name: self.slots[name] for name in names}
        self._versions |= {
            name: (s, s.tensor._version) for name, s in slots.items() if not s.tensor.is_inference()
        }
        rows = [
            (name, *slot, version)
            for name, (slot, version) in self._versions.items()
            if type(slot.table) is dict
        ]
        self._checks = [
            tuple(map(list, zip(*rows[start : start + _CHECKED_PER_CALL], strict=True)))
            for start in range(0, len(rows), _CHECKED_PER_CALL)
        ]

    def _look_for_edits(self) -> None:
        self._checks.append(self._checks.pop(0))
        names, tables, keys, tensors, versions = self._checks[-1]
        if list(map(_version_of, tensors)) == versions and all(
            map(operator.is_, map(dict.get, tables, keys), tensors)
        ):
            return
        self._has_warned = True
        rows = zip(names, tables, keys, tensors, versions, strict=True)
        edited = [
            name for name, table, key, t, version in rows if t._version != version or table.get(key) is not t
        ]
        logger.warning(
            "%s changed on the host, but this executor still has the earlier values. Call copyWeightsToDevice() to "
            "upload the changes",
            ", ".join(edited[:3]) + (f" and {len(edited) - 3} more" if len(edited) > 3 else ""),
        )


def _overwrite(tensor: Tensor, value: Tensor, may_have_changed: bool) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.shape != value.shape:  # a value for each replica, in place of one for each group
            tensor.data = value.to(tensor.dtype, copy=True)
        elif may_have_changed or not torch.equal(
            tensor.to(value.dtype), value
        ):  # narrowing may have rounded it
            tensor.copy_(value)
