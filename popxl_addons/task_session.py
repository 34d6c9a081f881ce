"""A Session that knows its streams and variables by name, and can be saved and resumed."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import popxl
from popxl.extending import PathLike, gather_replicas, interrupts_held, peek_variables, progress_of
from popxl.session import d2hStreamBufferMaps, h2dStreamBufferMaps
from popxl.tensor import Variable
from popxl.utils import Array
from popxl_addons import weights
from popxl_addons.dot_tree import DotTree
from popxl_addons.loader_positions import LoaderPositions
from popxl_addons.named_tensors import NamedTensorData, NamedTensors
from popxl_addons.saving import directory
from popxl_addons.saving.checkpoint import ROUNDING_STATE, Checkpoint, write_checkpoint
from popxl_addons.saving.directory import CheckpointError
from popxl_addons.saving.matching import ReportMissing, check_keys, fitted, writable
from popxl_addons.streams import InputStreams, OutputStreams
from popxl_addons.utils import write_variables_pb
from popxl_addons.weights import named_variables, values_to_save

__all__ = [
    "CheckpointError",
    "TaskSession",
    "has_checkpoint",
    "initialise_memmap_dir_from_checkpoint",
    "write_variables_pb",
]


def has_checkpoint(checkpoint_dir: PathLike) -> bool:
    """Whether a save to this directory has taken effect. One that was killed before that does not count."""
    return directory.current_root(Path(checkpoint_dir).expanduser()) is not None


def initialise_memmap_dir_from_checkpoint(checkpoint_dir: PathLike, memmap_dir: PathLike) -> None:
    """Copy a checkpoint's memory-mapped variables to `memmap_dir`. Do it before making variables from there."""
    with directory.reading(directory.local_directory(checkpoint_dir)) as files:
        Checkpoint(*files).copy_raw_files(Path(memmap_dir).expanduser())


def _may_diverge(variable: Variable) -> bool:
    """Whether reads can show values that the host copy, which has one for each group, lacks."""
    is_shared = variable.replica_grouping.group_size > 1 and not variable.location_info.sharded
    return variable.retrieval_mode == "all_replicas" and is_shared and not variable.host_copy.is_read_only


class TaskSession(popxl.Session):
    """A Session with named streams, a tree of variables and checkpoints.

    Args:
        inputs: The streams from the host, as `InputStreams` or whatever its `from_streams` takes.
        outputs: The streams to the host, likewise.
        state: The variables that a checkpoint holds.
        max_checkpoints: How many of the checkpoints that this session wrote are kept. By default, all.
        args: With `kwargs`, the arguments of `popxl.Session`, starting with `ir`.
    """

    initialise_memmap_dir_from_checkpoint = staticmethod(initialise_memmap_dir_from_checkpoint)

    def __init__(
        self,
        inputs: InputStreams | Iterable[popxl.HostToDeviceStream],
        outputs: OutputStreams | Iterable[popxl.DeviceToHostStream],
        state: NamedTensors,
        max_checkpoints: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if isinstance(max_checkpoints, popxl.Ir):
            raise TypeError("the fourth argument is max_checkpoints: pass the Ir as ir=...")
        if max_checkpoints is not None and max_checkpoints < 1:
            raise ValueError(
                f"max_checkpoints must be at least 1, or None to keep all, not {max_checkpoints}"
            )
        if not isinstance(state, DotTree | Mapping):
            raise TypeError(f"state must be NamedTensors, not {type(state).__name__}")
        self.inputs = inputs if isinstance(inputs, InputStreams) else InputStreams.from_streams(inputs)
        self.outputs = outputs if isinstance(outputs, OutputStreams) else OutputStreams.from_streams(outputs)
        self.state = state if isinstance(state, DotTree) else NamedTensors.from_dict(state)
        self.max_checkpoints = max_checkpoints
        self._session_state: dict[str, Any] = {"steps": 0}
        self._counted_runs = 0  # the finished runs that `_session_state` allows for
        self._runs_when_set = 0  # those when it was last replaced, which it owes nothing to
        self._positions: LoaderPositions | None = None
        self._loader_is_ahead = False  # whether it may have handed out batches that no finished run used
        self._saved: dict[Path, directory.Stamp] = {}  # oldest first
        super().__init__(*args, **kwargs)
        # As compiled: the Ir's options can change afterwards.
        self._rounds_at_random = popxl.compiler.Numerics.of(self.ir.options).stochastic_rounding

    def __exit__(self, error_type: object = None, *details: object) -> None:
        self._loader_is_ahead |= error_type is not None
        was_attached = self.is_attached
        super().__exit__(error_type, *details)
        has_fetched = was_attached and not self.is_attached and self.weights_to_host_on_exit
        if error_type is None and has_fetched and progress_of(self).fault is None:
            variables = [t for t in self.state.values_flat() if isinstance(t, Variable)]
            # The next block would otherwise give each replica its group's value, and a save would hold that.
            rows = {v: self.get_tensor_data(v) for v in variables if _may_diverge(v)}
            self.write_variables_data(rows, by_replica=True)
            gather_replicas(variables)  # one instance can then save alone

    @property
    def session_state(self) -> dict[str, Any]:
        """A dict that is saved as JSON. Its `"steps"` counts the finished runs that are behind the weights."""
        self._count_steps()
        return self._session_state

    @session_state.setter
    def session_state(self, state: dict[str, Any]) -> None:
        self._counted_runs = self._runs_when_set = progress_of(self).runs
        self._session_state = state

    def _count_steps(self) -> int:
        """Follow the Session's count of runs, which no interrupt can part from the weights, and return it."""
        runs, state = progress_of(self).runs, self._session_state
        if runs != self._counted_runs:
            steps = state.get("steps", 0) + max(runs, self._runs_when_set) - self._counted_runs
            self._loader_is_ahead = runs < self._counted_runs
            state["steps"], self._counted_runs = steps, runs
            self._runs_when_set = min(runs, self._runs_when_set)
        return runs

    @property
    def dataloader(self) -> Any:
        """None, or an object whose `save(filename)` and `resume(filename)` make it part of checkpoints."""
        return None if self._positions is None else self._positions.loader

    @dataloader.setter
    def dataloader(self, loader: Any) -> None:
        if loader is not None and not all(
            callable(getattr(loader, name, None)) for name in ("save", "resume")
        ):
            raise ValueError(
                f"a data loader needs the methods save and resume, unlike {type(loader).__name__}"
            )
        self._positions = None if loader is None else LoaderPositions(loader, self._count_steps())
        self._loader_is_ahead = False

    def add_session_state_info(self, info: Mapping[str, Any]) -> None:
        """Merge `info` into `session_state`."""
        self.session_state.update(info)

    def run(
        self, inputs: h2dStreamBufferMaps | None = None, downcast_inputs: bool = True
    ) -> dict[popxl.DeviceToHostStream, Array]:
        """`Session.run`, which counts as a step."""
        with self._step():
            return super().run(inputs, downcast_inputs)

    def run_with_outputs(
        self,
        inputs: h2dStreamBufferMaps | None = None,
        outputs: d2hStreamBufferMaps | None = None,
        downcast_inputs: bool = True,
    ) -> None:
        """`Session.run_with_outputs`, which counts as a step."""
        with self._step():
            super().run_with_outputs(inputs, outputs, downcast_inputs)

    @contextmanager
    def _step(self) -> Iterator[None]:
        before, positions = self._count_steps(), self._positions
        self._loader_is_ahead = True
        if positions is not None:
            positions.before_run(before, progress_of(self).runs_on_host)
        try:
            yield
        finally:
            if (runs := self._count_steps()) > before and positions is not None:
                positions.after_run(runs)

    def get_named_tensors_data(self) -> NamedTensorData:
        """The values of `state` under its keys. They are views of the host copies, which later transfers change."""
        named = self.state.to_dict()
        data = self.get_tensors_data(named.values())
        return NamedTensorData.from_dict({key: data[t] for key, t in named.items()})

    def load_from_session(self, src: TaskSession, report_missing: ReportMissing = "none") -> None:
        """Copy the variables whose keys both sessions have. `report_missing` is as for `load_checkpoint`."""
        own, theirs = self.state.to_dict(), src.state.to_dict()
        check_keys(report_missing, "the other session", own, theirs)
        shared = named_variables({key: t for key, t in own.items() if key in theirs})
        values = peek_variables(src, [theirs[key] for key in shared])
        data = {variable: fitted(variable, values[theirs[key]]) for key, variable in shared.items()}
        self.write_variables_data(writable(data), by_replica=True)

    def save_checkpoint(self, checkpoint_dir: PathLike) -> None:
        """Save `state`, `session_state`, `rounding_state` and the data loader, keeping at most `max_checkpoints`.

        If the process stops at any point, the directory holds either its previous checkpoint or the new one.
        After an exception, the loader's position is the one that goes with the last finished run.
        """
        variables = named_variables(self.state)
        data = {key: (variables[key], array) for key, array in values_to_save(self, variables).items()}
        runs, loader = self._count_steps(), self.dataloader
        if self._positions is not None and (self._loader_is_ahead or sys.exc_info()[0] is not None):
            loader = self._positions.at(runs)
        info = dict(self.session_state)
        if self._rounds_at_random:
            info[ROUNDING_STATE] = self.rounding_state
        if artifact := directory.artifact_name(checkpoint_dir):
            with directory.uploading(artifact) as path:
                write_checkpoint(path, data, info, loader)
            return
        path = Path(checkpoint_dir).expanduser().resolve()
        stamp = write_checkpoint(path, data, info, loader)
        self._saved.pop(path, None)
        self._saved[path] = stamp
        for old in list(self._saved)[: -self.max_checkpoints] if self.max_checkpoints else ():
            directory.delete(old, self._saved.pop(old))

    def load_checkpoint(
        self, checkpoint_dir: PathLike, report_missing: ReportMissing = "warn", skip_memmap: bool = False
    ) -> None:
        """Restore all that `save_checkpoint` saves. An error changes nothing.

        Args:
            checkpoint_dir: A directory, or `wandb://name`.
            report_missing: What to do about keys that only one side has: `"none"`, `"warn"` or `"error"`. A lost
                file, or no key in common, is always an error. Without `session_info.json`, the steps are 0.
            skip_memmap: Leave as they are the memory-mapped variables whose files
                `initialise_memmap_dir_from_checkpoint` copies.
        """
        with directory.reading(directory.local_directory(checkpoint_dir)) as files:
            checkpoint = Checkpoint(*files)
            data = checkpoint.read_variables(named_variables(self.state), report_missing, skip_memmap)
            session_state, loader = checkpoint.session_state(), self.dataloader
            with interrupts_held():
                if loader is not None:
                    loader.resume(filename=str(checkpoint.dataloader_file()))
                self.write_variables_data(data, by_replica=True)
                from_steps = self.rounding_state[0], int(session_state.get("steps", 0))
                self.rounding_state = session_state.pop(ROUNDING_STATE, from_steps)
                self.session_state, self.dataloader = session_state, loader

    def save_weights(self, path: PathLike, *, metadata: Mapping[str, str] | None = None) -> Path:
        """`popxl_addons.save_weights` for all of `state`."""
        return weights.save_weights(self, self.state, path, metadata=metadata)

    def load_weights(
        self, source: PathLike | weights.Named, strict: bool = True, **options: Any
    ) -> weights.WeightsReport:
        """`popxl_addons.load_weights` for all of `state`."""
        return weights.load_weights(self, self.state, source, strict, **options)
