"""A session's compiled programs: one for arrays, and one that pauses for callbacks."""

from __future__ import annotations

from collections.abc import Callable

import popxl
from popart.transfers import Transfers
from popxl.errors import OutOfMemoryError, PartialRunError, RunError
from popxl.extending import DeviceInfo, DeviceType, progress_of
from popxl.tensor import Variable


def _hand_over(session: popxl.Session) -> None:
    """Put the values in the host copies, from which the next session gets each replica's own where they are read."""
    session.weights_to_host()
    tensors = session.ir.main_graph.tensors
    apart = [t for t in tensors if isinstance(t, Variable) and t.retrieval_mode == "all_replicas"]
    session.write_variables_data({t: session.get_tensor_data(t).copy() for t in apart}, by_replica=True)


class Compiled:
    """Compiles each when it is first needed, and passes the variables from one to the other.

    Attributes:
        active: The one that holds the latest values.
        is_prepared: Whether `prepareDevice` has been called.
    """

    def __init__(
        self, ir: popxl.Ir, device: DeviceInfo, transfers: Transfers, start: Callable[[popxl.Session], None]
    ) -> None:
        self._ir, self._device, self._transfers, self._start = ir, device, transfers, start
        self._sessions: dict[bool, tuple[popxl.Session, DeviceInfo]] = {}  # by whether it is for callbacks
        self.active: popxl.Session | None = None
        self.is_prepared = False

    def prepared(self, action: str) -> popxl.Session:
        """The active one, for an action that needs the device."""
        if not self.is_prepared:
            raise RunError(f"call prepareDevice before {action}")
        return self.active or self.activate(for_callbacks=False)

    def consistent(self, action: str) -> popxl.Session:
        """The same, for an action that also needs whole weights."""
        session = self.prepared(action)
        if fault := progress_of(session).fault:
            raise PartialRunError(
                f"{action} is refused, because {fault}. Call weightsFromHost() to go back to the host copy, or "
                "weightsToHost(acceptPartial=True) to take the values as they are"
            )
        return session

    def activate(self, for_callbacks: bool) -> popxl.Session:
        """The one for a kind of step IO, with the latest values of the variables."""
        previous, was_compiled = self.active, for_callbacks in self._sessions
        if previous is not None and not (was_compiled and self._sessions[for_callbacks][0] is previous):
            _hand_over(previous)
        session, device = self.compile(for_callbacks)
        if session is previous:
            return session
        device.attach()
        if previous is None:
            self._start(session)
        else:
            if was_compiled:
                session.weights_from_host()
            session.rounding_state = previous.rounding_state
        self.active = session
        return session

    def compile(self, for_callbacks: bool) -> tuple[popxl.Session, DeviceInfo]:
        """The one for a kind of step IO, and its device, which this does not attach."""
        if for_callbacks in self._sessions:
            return self._sessions[for_callbacks]
        device = self._device
        if device.type is not DeviceType.Ipu:
            # A simulated device of its own keeps this session's values while others detach the user's.
            kind = DeviceType.Cpu if device.type is DeviceType.Cpu else DeviceType.IpuModel
            device = DeviceInfo(kind, chip=device.chip, stands_in_for_hardware=device.stands_in_for_hardware)
        try:
            session = popxl.Session(
                self._ir,
                device,
                check_memory=not for_callbacks,
                on_transfer=self._transfers.on_transfer if for_callbacks else None,
                warn_unused_slots=False,  # an anchor need not be returned for every micro-batch
            )
        except OutOfMemoryError as error:
            advice = "To run it here anyway, use createCpuDevice()."
            raise OutOfMemoryError("\n".join([*error.findings, advice]), findings=error.findings) from None
        return self._sessions.setdefault(for_callbacks, (session, device))
