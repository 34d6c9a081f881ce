"""The Session."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from popxl import compiler
from popxl._base.collector import collector_paused
from popxl._base.log import logger
from popxl._ir import Constant, DeviceToHostStream, HostToDeviceStream, Ir, Tensor, Variable
from popxl._ir.display import dot
from popxl._ir.graph import callees_first
from popxl._ir.streams import StreamSet
from popxl.backends import DeviceManager
from popxl.compiler.driver import legalise
from popxl.compiler.runtime_checks import with_checks
from popxl.compiler.transfer_counts import check_transfers, count_transfers
from popxl.compiler.transfer_hooks import TransferHook, with_transfer_hook
from popxl.errors import CoreError
from popxl.model import Chip
from popxl.report.profile import Profile
from popxl.session.devices import DeviceInfo, DeviceType, backend_for, resolve_device
from popxl.session.host_io import HostLayout, check_streams
from popxl.session.modelling import Modelled
from popxl.session.state import Progress, WeightState
from popxl.session.synthetic import SyntheticData
from popxl.session.weights import Weights, checked_data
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
        self._manager = manager or DeviceManager(options.backend or backend_for(device_desc))
        if options.backend not in (None, self._manager.backend):
            raise ValueError("the options and the manager name different back ends")
        self._options = dataclasses.replace(options, backend=self._manager.backend)
        self.ir_ = ir
        dot.final_checkpoint(ir)
        whole = compiler.compile(ir, dataclasses.replace(options, backend=None))
        self._program = legalise(
            with_transfer_hook(with_checks(whole, debug), on_transfer), ir, self._options
        )
        self._synthetic = None if synthetic_data is None else SyntheticData(synthetic_data, whole.inputs)
        self._device = resolve_device(device_desc, self._get_ipu_count())
        self._modelled = Modelled(ir, whole, options, self._device.chip if chip is None else chip)
        if self._device.type is not DeviceType.Cpu:
            self._modelled.check(self._program, check_memory, self._device.stands_in_for_hardware)
        self._load()
        self._weights = Weights(ir, self._program)
        self._state = WeightState(ir, self._weights, self._executable, weights_to_host_on_exit)
        self._weights_to_host_on_exit = weights_to_host_on_exit
        graphs = callees_first(ir.main_graph)
        self._fewest_transfers = count_transfers(graphs, min)
        self._most_transfers = count_transfers(graphs, max) if warn_unused_slots else {}
        self._layout = HostLayout(ir.num_host_transfers, self._program.replicas)
        self._checked_layout: HostLayout | None = None
        self._was_attached_stack: list[bool] = []
        ir._has_session = True
        if self.is_attached:
            self._prepare("send weights")

    @property
    def ir(self) -> Ir:
        """The Ir that was compiled."""
        return self.ir_

    @property
    def is_attached(self) -> bool:
        """Whether the session holds its device, and so can run."""
        return self._device.isAttached

    @property
    def weights_to_host_on_exit(self) -> bool:
        """Whether leaving the block refreshes the host copies."""
        return self._weights_to_host_on_exit

    def __enter__(self: S) -> S:
        with self._state.lock.held():
            was_attached = self.is_attached
            if not was_attached:
                self._load()
                self._device.attach()
                try:
                    self._prepare("send weights")
                except BaseException:
                    self._device.detach()
                    raise
                self._state.open_blocks = self._was_attached_stack
            self._was_attached_stack.append(was_attached)
            self._state.was_entered = True
        return self

    def __exit__(self, error_type: object = None, *details: object) -> None:
        state = self._state
        with state.lock.held():
            if not self._was_attached_stack or self._was_attached_stack.pop():
                return
            state.open_blocks, fetches = None, self._weights_to_host_on_exit
            self._device._users[state] = None  # in case the device was detached by hand
            try:
                self._device._detach(fetches=True)
            except Exception as failure:
                if error_type is None:
                    raise
                logger.warning("the weights could not be fetched on leaving the session: %r", failure)
            if fetches and error_type is None and state.progress.fault is None:
                state.gather()  # after an exception, the other instances may never come
            elif fetches:
                self._weights.keep_replicas_apart()

    def profile(self) -> Profile:
        """What one run would need on IPUs, as `popxl.estimate` gives it. It runs nothing."""
        return self._modelled.profile

    def expected_inputs(self) -> set[HostToDeviceStream]:
        """The set of streams that a run must be given, in creation order."""
        return StreamSet(self._program.inputs)

    def create_host_outputs(self) -> dict[DeviceToHostStream, Array]:
        """Zeroed arrays for `run_with_outputs`."""
        layout = self._current_layout()
        return {stream: layout.allocate(stream) for stream in self._program.outputs}

    def run(
        self, inputs: h2dStreamBufferMaps | None = None, downcast_inputs: bool = True
    ) -> dict[DeviceToHostStream, Array]:
        """Run the main graph once, and return a new array for each output stream.

        Each array has the shape `(num_host_transfers, replicas, *stream.shape)`, without those of the first
        two axes that are 1. With `downcast_inputs`, 64-bit arrays may feed 32-bit streams.
        """
        with self._state.exclusive():
            self._prepare("run")
            outputs = self.create_host_outputs()
            self._execute(self._input_arrays(inputs, downcast_inputs), list(outputs.values()))
        return outputs

    def run_with_outputs(
        self,
        inputs: h2dStreamBufferMaps | None = None,
        outputs: d2hStreamBufferMaps | None = None,
        downcast_inputs: bool = True,
    ) -> None:
        """As `run`, filling the caller's arrays."""
        with self._state.exclusive():
            self._prepare("run")
            sources, targets = self._input_arrays(inputs, downcast_inputs), self._output_arrays(outputs)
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
            self._prepare("fetch weights")
            self._state.to_host(accept_partial)

    def weights_from_host(self) -> None:
        """Overwrite every variable on the device with its host copy."""
        with self._state.exclusive():
            self._prepare("send weights")
            self._state.send()

    def get_tensor_data(self, tensor: Tensor) -> Array:
        """The value of a variable or constant. It is a view of the host copy, which later transfers change."""
        return self.get_tensors_data([tensor])[tensor]

    def get_tensors_data(self, tensors: Iterable[Tensor]) -> dict[Tensor, Array]:
        """As `get_tensor_data` for several, with at most one transfer."""
        if not isinstance(tensors, Iterable):
            raise TypeError(f"expected a list of tensors, not {tensors!r}. get_tensor_data reads one")
        stored = [self._own(t, (Variable, Constant), "read") for t in tensors]
        if variables := [t for t in stored if isinstance(t, Variable)]:
            with self._state.exclusive():
                self._state.refresh(variables)
        return {t: t._retrieved() if isinstance(t, Variable) else t.data for t in stored}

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
                self._prepare("send weights")

    def _load(self) -> None:
        """Have the manager load the Program, which it may have evicted while the session was detached."""
        device = self._device
        self._executable = self._manager.load(self._program, self._options, lambda: device.isAttached)

    def _own(self, t: Any, kinds: tuple[type, ...], use: str) -> Any:
        if not isinstance(t, kinds):
            names = " or ".join(kind.__name__ for kind in kinds)
            raise TypeError(f"only a {names} can be {use}, not {t!r}. Other tensors travel on streams")
        if isinstance(t, Tensor) and t.ir is not self.ir_:
            raise ValueError(f"{t.name} belongs to {t.ir}, not to the session's {self.ir_}")
        return t

    def _prepare(self, action: str) -> None:
        """A device that was attached by hand, or by another session, does not hold the weights yet."""
        attachment = self._device._attachment
        if attachment is None:
            raise ValueError(f"cannot {action} while the session is detached: do it inside `with session:`")
        if self._state.attachment is not attachment:
            self._check_device()
            self._load()
            self._device._users[self._state] = None
            self._state.attach(self._executable, attachment)

    def _check_device(self) -> None:
        if not self._device.holds(self._program.ipus * self._program.replicas):
            raise CoreError(
                f"the program needs {self._get_ipu_count()} IPUs, but the device has {self._device.numIpus}"
            )

    def _get_ipu_count(self) -> int:
        """The IPUs of all replicas, rounded up to a power of two."""
        return 1 << (self._program.ipus * self._program.replicas - 1).bit_length()

    def _current_layout(self) -> HostLayout:
        if self._layout.transfers != self.ir_._num_host_transfers:
            self._layout = HostLayout(self.ir_._num_host_transfers, self._program.replicas)
        return self._layout

    def _input_arrays(self, inputs: h2dStreamBufferMaps | None, downcast: bool) -> list[Array]:
        given, layout = {} if inputs is None else inputs, self._current_layout()
        if self._synthetic is not None:
            given = self._synthetic.completed(given, layout)
        check_streams(given, self._program.inputs, "inputs")
        return [layout.input_array(stream, given[stream], downcast) for stream in self._program.inputs]

    def _output_arrays(self, outputs: d2hStreamBufferMaps | None) -> list[Array]:
        given, layout = {} if outputs is None else outputs, self._current_layout()
        check_streams(given, self._program.outputs, "outputs")
        return [layout.output_array(stream, given[stream]) for stream in self._program.outputs]

    def _execute(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        layout = self._layout
        if (
            layout is not self._checked_layout
        ):  # each run reads num_host_transfers, so no earlier check is certain
            layout.check_use(self._fewest_transfers, self._most_transfers)
            self._checked_layout = layout
        counts = self._state.run(inputs, outputs, layout.transfers)
        if counts and max(counts) > layout.transfers:  # a back end that does not check
            check_transfers((*self._program.inputs, *self._program.outputs), counts, layout.transfers)


def progress_of(session: Session) -> Progress:
    """How many finished runs are behind a session's weights, and whether they are whole."""
    return session._state.progress
