"""The Session."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from popxl import compiler
from popxl._base.arguments import as_int
from popxl._base.collector import collector_paused
from popxl._ir import Constant, DeviceToHostStream, HostToDeviceStream, Ir, Tensor, Variable
from popxl._ir.display import dot
from popxl._ir.streams import StreamSet
from popxl.backends import DeviceManager
from popxl.compiler.driver import legalise
from popxl.compiler.rounding import run_key
from popxl.compiler.runtime_checks import with_checks
from popxl.compiler.transfer_counts import check_transfers
from popxl.compiler.transfer_hooks import TransferHook, with_transfer_hook
from popxl.model import Chip
from popxl.model.backend import cycles_by_count
from popxl.model.trips import TripCounts
from popxl.report.profile import Profile
from popxl.report.ranges import Ranges
from popxl.session.connection import Connection
from popxl.session.devices import DeviceInfo, DeviceType, backend_for, ipu_count, resolve_device
from popxl.session.host_io import HostIo
from popxl.session.modelling import Modelled
from popxl.session.recorder import Recorder
from popxl.session.state import Progress
from popxl.session.watched import Patterns, Watched
from popxl.session.writes import check_writable, checked_data
from popxl.utils import Array

h2dStreamBufferMaps: TypeAlias = Mapping[HostToDeviceStream, Any]
d2hStreamBufferMaps: TypeAlias = Mapping[DeviceToHostStream, Array]

S = TypeVar("S", bound="Session")


class Session:
    """Compiles a snapshot of an Ir, and runs it inside `with session:`.

    Entering sends the variables' host copies to the device, and leaving brings them back, even by an exception.
    A run that raises is undone, unless it had finished. If neither is possible, the session raises PartialRunError
    until it is told which values to go on from.

    Args:
        ir: The program.
        device_desc: `"cpu"`, `"ipu_model"`, `"ipu_hw"` or a device. All compute on this machine, except
            `"ipu_hw"` when a Poplar SDK is enabled.
        weights_to_host_on_exit: Whether leaving the block refreshes the host copies.
        options: Another back end, or switches for isolating a fault.
        manager: A device to share with other sessions. Its back end is used.
        debug: Stop a run with a BadValueError at the first NaN or infinity, or dynamic window that overruns its
            axis. A list of `"nan"`, `"inf"` and `"index"` chooses among them. `"skipped"` adds the indices that
            scatters and `onehot` pass over. Other indices and labels are always checked.
        synthetic_data: `"zeros"` or `"random"` makes up the inputs that a run is not given.
        chip: The chip to model, as in `popxl.estimate`. It defaults to the device's.
        check_memory: On any device but `"cpu"`, raise OutOfMemoryError for a program that certainly cannot
            fit the chip, and warn of one that probably cannot. `"ipu_hw"` only warns.
        on_transfer: Called with the stream and the replica just before each host load, and just after each host
            store. It may fill or read that transfer's slot in the arrays of `run_with_outputs`.
        warn_unused_slots: Warn if a stream always makes fewer transfers than `ir.num_host_transfers`.
        watch: Record in `watched` each tensor whose name or scope matches a pattern, such as `"layers.2.*"`.
        ranges: Count in `ranges` how much of each float16 tensor underflows or nears the maximum.
    """

    @collector_paused()
    def __init__(
        self,
        ir: Ir,
        device_desc: str | DeviceInfo = "cpu",
        weights_to_host_on_exit: bool = True,
        *,
        options: compiler.CompilationOptions | None = None,
        manager: DeviceManager | None = None,
        debug: bool | str | Iterable[str] = False,
        synthetic_data: str | None = None,
        chip: str | Chip | None = None,
        check_memory: bool = True,
        on_transfer: TransferHook | None = None,
        warn_unused_slots: bool = True,
        watch: Patterns | None = None,
        ranges: bool = False,
    ) -> None:
        if not isinstance(ir, Ir):
            raise TypeError(f"a Session needs an Ir, not {type(ir).__name__}")
        if not any(graph.ops for graph in ir.graphs):
            raise RuntimeError("the Ir has no ops, so there is nothing to run")
        options = options or compiler.CompilationOptions()
        if not isinstance(options, compiler.CompilationOptions):
            raise TypeError(f"options must be a popxl.CompilationOptions, not {type(options).__name__}")
        if manager is not None and not isinstance(manager, DeviceManager):
            raise TypeError(f"manager must be a popxl.backends.DeviceManager, not {type(manager).__name__}")
        manager = manager or DeviceManager(options.backend or backend_for(device_desc, options))
        if options.backend not in (None, manager.backend):
            raise ValueError("the options and the manager name different back ends")
        targeted = dataclasses.replace(options, backend=manager.backend)
        self.ir_ = ir
        dot.write_if_enabled(ir, "Final")
        whole = compiler.compile(ir, dataclasses.replace(options, backend=None))
        self._recorder = Recorder(ir, watch, ranges)
        checked = self._recorder.connected(with_checks(self._recorder.probed(whole, options), debug))
        weigh = functools.partial(cycles_by_count, ir)
        program = legalise(with_transfer_hook(checked, on_transfer), ir, targeted, weigh)
        self._host_io = HostIo(ir, program, synthetic_data, warn_unused_slots)
        device = resolve_device(device_desc, ipu_count(program))
        self._modelled = Modelled(
            ir, whole, options, device.chip if chip is None else chip, self._recorder.counts
        )
        if device.type is not DeviceType.Cpu:
            self._modelled.check(program, check_memory, device.stands_in_for_hardware)
        self._connection = Connection(ir, program, device, manager, targeted, weights_to_host_on_exit)
        self._state = self._connection.state
        self._rounding_seed, self._earlier_runs = program.numerics.seed, 0

    @property
    def ir(self) -> Ir:
        """The Ir that was compiled."""
        return self.ir_

    @property
    def is_attached(self) -> bool:
        """Whether the session holds its device, and so can run."""
        return self._connection.device.isAttached

    @property
    def weights_to_host_on_exit(self) -> bool:
        """Whether leaving the block refreshes the host copies."""
        return self._connection.fetches_on_exit

    @property
    def rounding_state(self) -> tuple[int, int]:
        """The seed of stochastic rounding, and how many runs have drawn on it. Set it to resume a run exactly.

        The count follows the weights: a run that is undone or given up is not in it.
        """
        return self._rounding_seed, self._earlier_runs + self._state.progress.runs

    @rounding_state.setter
    def rounding_state(self, state: tuple[int, int]) -> None:
        if not isinstance(state, Sequence) or len(state) != 2:
            raise TypeError(f"rounding_state must be a pair of a seed and a number of runs, not {state!r}")
        seed, runs = as_int(state[0], "the seed"), as_int(state[1], "the number of runs")
        self._rounding_seed, self._earlier_runs = seed, runs - self._state.progress.runs

    @property
    def watched(self) -> Watched:
        """The values of the tensors that `watch` chose, in the last run, or as far as that got before it raised."""
        return self._recorder.watched

    @property
    def ranges(self) -> Ranges:
        """With `ranges=True`, how the float16 values of the last run sit in that type's range, by source line."""
        if self._recorder.counts is None:
            raise ValueError("this session does not measure ranges: make it with Session(ir, ranges=True)")
        return self._recorder.counts.ranges()

    def __enter__(self: S) -> S:
        self._connection.enter()
        return self

    def __exit__(self, error_type: object = None, *details: object) -> None:
        self._connection.exit(has_failed=error_type is not None)

    def profile(self, trips: TripCounts | None = None) -> Profile:
        """What one run would need on IPUs, as `popxl.estimate` gives it. It runs nothing.

        A `while_loop` is priced by `trips` if that has a count for it, and else by the last run that finished.
        With `ranges=True` it also holds the `ranges` of the last run, and its report shows them.
        """
        profile = self._modelled.profile if trips is None else self._modelled.profile_on(None, trips)
        return profile.with_ranges(self.ranges if self._recorder.counts else None)

    def expected_inputs(self) -> set[HostToDeviceStream]:
        """The set of streams that a run must be given, in creation order."""
        return StreamSet(self._connection.program.inputs)

    def create_host_outputs(self) -> dict[DeviceToHostStream, Array]:
        """Zeroed arrays for `run_with_outputs`."""
        return {stream: self._host_io.allocate(stream) for stream in self._connection.program.outputs}

    def run(
        self, inputs: h2dStreamBufferMaps | None = None, downcast_inputs: bool = True
    ) -> dict[DeviceToHostStream, Array]:
        """Run the main graph once, and return a new array for each output stream.

        Each array has the shape `(num_host_transfers, replicas, *stream.shape)`, without those of the first
        two axes that are 1. With `downcast_inputs`, 64-bit arrays may feed 32-bit streams.
        """
        with self._state.exclusive():
            self._connection.prepare("run")
            outputs = self.create_host_outputs()
            self._execute(self._host_io.inputs(inputs, downcast_inputs), list(outputs.values()))
        return outputs

    def run_with_outputs(
        self,
        inputs: h2dStreamBufferMaps | None = None,
        outputs: d2hStreamBufferMaps | None = None,
        downcast_inputs: bool = True,
    ) -> None:
        """As `run`, filling the caller's arrays."""
        with self._state.exclusive():
            self._connection.prepare("run")
            sources, targets = self._host_io.inputs(inputs, downcast_inputs), self._host_io.outputs(outputs)
            # The engine reads inputs in place, so one that an output would overwrite needs a copy.
            sources = [
                a.copy() if any(np.may_share_memory(a, target) for target in targets) else a for a in sources
            ]
            self._execute(sources, targets)

    def weights_to_host(self, *, accept_partial: bool = False) -> None:
        """Refresh every variable's host copy from the device.

        With `accept_partial`, take the values even if they are half an update, and carry on from them.
        """
        with self._state.exclusive():
            self._connection.prepare("fetch weights")
            self._state.to_host(accept_partial)

    def weights_from_host(self) -> None:
        """Overwrite every variable on the device with its host copy."""
        with self._state.exclusive():
            self._connection.prepare("send weights")
            self._state.send()

    def get_tensor_data(self, tensor: Tensor) -> Array:
        """The value of a variable or constant. It is a view of the host copy, which later transfers change."""
        return self.get_tensors_data([tensor])[tensor]

    def get_tensors_data(self, tensors: Iterable[Tensor]) -> dict[Tensor, Array]:
        """As `get_tensor_data` for several, with at most one transfer."""
        return {
            t: t.host_copy.read() if isinstance(t, Variable) else t.data for t in self._refreshed(tensors)
        }

    def _refreshed(self, tensors: Iterable[Tensor]) -> list[Any]:
        if not isinstance(tensors, Iterable):
            raise TypeError(f"expected a list of tensors, not {tensors!r}. get_tensor_data reads one")
        stored = [self._own(t, (Variable, Constant), "read") for t in tensors]
        if variables := [t for t in stored if isinstance(t, Variable)]:
            with self._state.exclusive():
                self._state.refresh(variables)
        return stored

    def write_variable_data(self, tensor: Variable, data: Any) -> None:
        """Set a variable, on the host and on the device if attached. An array must have its exact type."""
        self.write_variables_data({self._own(tensor, (Variable,), "written"): data})

    def write_variables_data(self, tensors: Mapping[Variable, Any], *, by_replica: bool = False) -> None:
        """As `write_variable_data` for several. If any is refused, none is written.

        With `by_replica`, a variable that has `retrieval_mode="all_replicas"` takes either a value for each group
        or what reading it gives, a value for each replica.
        """
        if not isinstance(tensors, Mapping):
            raise TypeError(f"expected a dict from variable to data, not {type(tensors).__name__}")
        checked = {
            t: checked_data(self._own(t, (Variable,), "written"), data, by_replica)
            for t, data in tensors.items()
        }
        with self._state.exclusive():
            self._state.write(checked, by_replica)
            if self.is_attached:
                self._connection.prepare("send weights")

    def _own(self, t: Any, kinds: tuple[type, ...], use: str) -> Any:
        if not isinstance(t, kinds):
            names = " or ".join(kind.__name__ for kind in kinds)
            raise TypeError(f"only a {names} can be {use}, not {t!r}. Other tensors travel on streams")
        if isinstance(t, Tensor) and t.ir is not self.ir_:
            raise ValueError(f"{t.name} belongs to {t.ir}, not to the session's {self.ir_}")
        return t

    def _execute(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        program, transfers = self._connection.program, self._host_io.checked_transfers()
        if program.noise_key is not None:
            key = run_key(*self.rounding_state)
            self._state.executable.write_shared(program.noise_key, range(program.replicas), 0, key)
        self._recorder.begin_run()
        counts = self._state.run(inputs, outputs, transfers)
        self._modelled.note_run(program, self._state.executable)
        if counts and max(counts) > transfers:  # a back end that does not check
            check_transfers((*program.inputs, *program.outputs), counts, transfers)


def connection_of(session: Session) -> Connection:
    """A session's device side."""
    return session._connection


def host_io_of(session: Session) -> HostIo:
    """A session's host side."""
    return session._host_io


def run_in_order(session: Session, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
    """As `run_with_outputs`, for a caller whose arrays are right: it checks and converts none.

    They are C-ordered and apart, in the order of `expected_inputs` and of `create_host_outputs`.
    """
    with session._state.exclusive():
        session._connection.prepare("run")
        session._execute(inputs, outputs)


def peek_variables(session: Session, variables: Iterable[Tensor]) -> dict[Tensor, Array]:
    """As `get_tensors_data`, but as read-only views that are valid until the next write or fetch. Nothing is copied."""
    return {
        t: t.host_copy.peek() if isinstance(t, Variable) else t.data for t in session._refreshed(variables)
    }


def edit_variable(session: Session, variable: Variable, edit: Callable[[Array], object]) -> None:
    """As `write_variable_data`, for any parts of a variable: `edit` is given the host copy, and must not keep it.

    That has the current values, or zeros for deferred data that has not been made.
    """
    check_writable(session._own(variable, (Variable,), "written"))
    with session._state.exclusive():
        session._state.edit(variable, edit)
        if session.is_attached:
            session._connection.prepare("send weights")


def progress_of(session: Session) -> Progress:
    """How many finished runs are behind a session's weights, and whether they are whole."""
    return session._state.progress
