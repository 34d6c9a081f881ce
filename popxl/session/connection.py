"""Loads a Session's Program on its device, and attaches and detaches as `with` blocks begin and end."""

from __future__ import annotations

from popxl._base.log import logger
from popxl._ir import Ir
from popxl.backends import DeviceManager
from popxl.compiler import CompilationOptions, Program
from popxl.compiler.target import Executable
from popxl.errors import CoreError
from popxl.session.devices import DeviceInfo, DeviceType, ipu_count
from popxl.session.state import Newest, OnDetach, WeightState
from popxl.session.weights import Weights


class Connection:
    """One Session's use of a device, which others may share, and which the user may attach and detach by hand.

    Attributes:
        blocks: For each open `with` block, whether the device was attached before it.
    """

    def __init__(
        self,
        ir: Ir,
        program: Program,
        device: DeviceInfo,
        manager: DeviceManager,
        options: CompilationOptions,
        fetches_on_exit: bool,
    ) -> None:
        self.program, self.device, self.fetches_on_exit = program, device, fetches_on_exit
        self._manager, self._options, self._weights = manager, options, Weights(ir, program)
        is_offline = device.type is DeviceType.OfflineIpu  # it can never attach, so it needs no memory
        self.state = WeightState(ir, self._weights, None if is_offline else self._load())
        self.blocks: list[bool] = []
        self._was_entered = self._block_attached = False  # since the device was last detached
        if self.device.isAttached:
            self.prepare("send weights")

    def enter(self) -> None:
        """Begin a block, attaching if need be."""
        with self.state.lock.held():
            was_attached = self.device.isAttached
            if not was_attached:
                self._load()
                self.device.attach()
                try:
                    self.prepare("send weights")
                except BaseException:
                    self.device.detach()
                    raise
                self._block_attached = True
            self.blocks.append(was_attached)
            self._was_entered = True

    def exit(self, has_failed: bool) -> None:
        """End a block. The one that attached fetches the weights and detaches."""
        with self.state.lock.held():
            if not self.blocks or self.blocks.pop():
                return
            self._block_attached = False
            self.device.users[self] = None  # in case the device was detached by hand
            try:
                self.device.release(fetches=True)
            except Exception as failure:
                if not has_failed:
                    raise
                logger.warning("the weights could not be fetched on leaving the session: %r", failure)
            if self.fetches_on_exit and not has_failed and self.state.newest is not Newest.NEITHER:
                self.state.gather()  # after an exception, the other instances may never come
            elif self.fetches_on_exit:
                self._weights.keep_replicas_apart()

    def prepare(self, action: str) -> None:
        """A device that was attached by hand, or by another session, does not hold the weights yet."""
        device, attachment = self.device, self.device.attachment
        if attachment is None:
            raise ValueError(f"cannot {action} while the session is detached: do it inside `with session:`")
        if self.state.attachment is not attachment:
            if not device.holds(self.program.ipus * self.program.replicas):
                raise CoreError(
                    f"the program needs {ipu_count(self.program)} IPUs, but the device has {device.numIpus}"
                )
            executable = self._load()
            device.users[self] = None
            self.state.attach(executable, attachment)

    def on_detach(self, fetches: bool) -> None:
        """The device calls this. It `fetches` when a block of any of its sessions ends."""
        with self.state.exclusive():
            if not self.fetches_on_exit:
                action = OnDetach.DISCARD
            elif self._block_attached and not self.blocks:  # upstream's way to detach without a transfer
                action = OnDetach.DISCARD_AND_WARN
            else:
                action = OnDetach.FETCH if fetches or self._was_entered else OnDetach.FETCH_LATER
            self._was_entered = self._block_attached = False
            self.state.detach(action)

    def _load(self) -> Executable:
        """The manager may have evicted the Program while the session was detached."""
        device = self.device
        return self._manager.load(self.program, self._options, lambda: device.isAttached)
