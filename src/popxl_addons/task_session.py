"""A Session that knows its streams and variables by name, and can be saved and resumed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

import popxl
from popxl.extending import names_user_line
from popxl.session import d2hStreamBufferMaps, h2dStreamBufferMaps
from popxl.tensor import Variable
from popxl.utils import Array
from popxl_addons import weights
from popxl_addons._shared import abridged, logger
from popxl_addons.dot_tree import DotTree
from popxl_addons.named_tensors import NamedTensorData, NamedTensors
from popxl_addons.saving import artifacts, directory
from popxl_addons.saving.checkpoint import Checkpoint, write_checkpoint
from popxl_addons.saving.directory import CheckpointError
from popxl_addons.saving.durable import PathLike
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

ReportMissing = Literal["none", "warn", "error"]


def has_checkpoint(checkpoint_dir: PathLike) -> bool:
    """Whether a save to this directory has taken effect. One that was killed before that does not count."""
    return directory.exists(Path(checkpoint_dir).expanduser())


@names_user_line
def initialise_memmap_dir_from_checkpoint(checkpoint_dir: PathLike, memmap_dir: PathLike) -> None:
    """Copy a checkpoint's memory-mapped variables to `memmap_dir`. Do it before making variables from there."""
    with directory.reading(artifacts.local_directory(checkpoint_dir)) as files:
        Checkpoint(*files).copy_raw_files(Path(memmap_dir).expanduser())


def _report(mode: ReportMissing, source: str, absences: Mapping[str, list[str]]) -> None:
    if mode not in get_args(ReportMissing):
        raise ValueError(f'report_missing must be "none", "warn" or "error", not {mode!r}')
    lines = "".join(f"\n  {what}: {abridged(names)}" for what, names in absences.items() if names)
    if lines and mode == "error":
        raise CheckpointError(f"{source} does not match this session, so nothing was loaded:{lines}")
    if lines and mode == "warn":
        logger.warning("%s does not match this session:%s", source, lines)


def _one_sided(own: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, list[str]]:
    return {
        "missing": [key for key in own if key not in theirs],
        "unexpected": [key for key in theirs if key not in own],
    }


def _is_read_only_copy(variable: Variable, data: Array) -> bool:
    """A read-only file cannot be written, and need not be if it holds the data already."""
    mapped = variable.memmap
    if mapped is None or mapped.flags.writeable or (mapped.dtype, mapped.shape) != (data.dtype, data.shape):
        return False
    return np.array_equal(mapped.reshape(-1).view(np.uint8), data.reshape(-1).view(np.uint8))


class TaskSession(popxl.Session):
    """A Session with named streams, a tree of variables and checkpoints.

    Args:
        inputs: The streams from the host, as `InputStreams` or a list.
        outputs: The streams to the host, as `OutputStreams` or a list.
        state: The variables that a checkpoint holds.
        max_checkpoints: How many of the checkpoints that this session wrote are kept. None keeps all.
        args: With `kwargs`, the arguments of `popxl.Session`, starting with `ir`.

    Attributes:
        session_state: A dict that is saved as JSON. Its `"steps"` counts the runs.
    """

    initialise_memmap_dir_from_checkpoint = staticmethod(initialise_memmap_dir_from_checkpoint)

    @names_user_line
    def __init__(
        self,
        inputs: InputStreams | Iterable[popxl.HostToDeviceStream],
        outputs: OutputStreams | Iterable[popxl.DeviceToHostStream],
        state: NamedTensors,
        max_checkpoints: int | None = 1,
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
        self.session_state: dict[str, Any] = {"steps": 0}
        self._dataloader: Any = None
        self._saved: list[Path] = []  # oldest first
        super().__init__(*args, **kwargs)

    @property
    def dataloader(self) -> Any:
        """None, or an object whose `save(filename)` and `resume(filename)` make it part of checkpoints."""
        return self._dataloader

    @dataloader.setter
    @names_user_line
    def dataloader(self, loader: Any) -> None:
        if loader is not None and not all(
            callable(getattr(loader, name, None)) for name in ("save", "resume")
        ):
            raise ValueError(
                f"a data loader needs the methods save and resume, unlike {type(loader).__name__}"
            )
        self._dataloader = loader

    def add_session_state_info(self, info: Mapping[str, Any]) -> None:
        """Merge `info` into `session_state`."""
        self.session_state.update(info)

    def run(
        self, inputs: h2dStreamBufferMaps | None = None, downcast_inputs: bool = True
    ) -> dict[popxl.DeviceToHostStream, Array]:
        """`Session.run`, which counts as a step."""
        outputs = super().run(inputs, downcast_inputs)
        self._count_step()
        return outputs

    def run_with_outputs(
        self,
        inputs: h2dStreamBufferMaps | None = None,
        outputs: d2hStreamBufferMaps | None = None,
        downcast_inputs: bool = True,
    ) -> None:
        """`Session.run_with_outputs`, which counts as a step."""
        super().run_with_outputs(inputs, outputs, downcast_inputs)
        self._count_step()

    def _count_step(self) -> None:
        self.session_state["steps"] = self.session_state.get("steps", 0) + 1

    def get_named_tensors_data(self) -> NamedTensorData:
        """The values of `state` under its keys. They are views of the host copies, which later transfers change."""
        named = self.state.to_dict()
        data = self.get_tensors_data(named.values())
        return NamedTensorData.from_dict({key: data[t] for key, t in named.items()})

    @names_user_line
    def load_from_session(self, src: TaskSession, report_missing: ReportMissing = "none") -> None:
        """Copy the variables whose keys both sessions have. `report_missing` is as for `load_checkpoint`."""
        own, theirs = self.state.to_dict(), src.state.to_dict()
        _report(report_missing, "the other session", _one_sided(own, theirs))
        shared = named_variables({key: t for key, t in own.items() if key in theirs})
        data = src.get_tensors_data([theirs[key] for key in shared])
        self._restore({variable: data[theirs[key]] for key, variable in shared.items()})

    def _restore(self, data: Mapping[Variable, Array]) -> None:
        writable = {v: array for v, array in data.items() if not _is_read_only_copy(v, array)}
        self.write_variables_data(writable, by_replica=True)

    @names_user_line
    def save_checkpoint(self, checkpoint_dir: PathLike) -> None:
        """Save `state`, `session_state` and the data loader. Then delete those beyond `max_checkpoints`.

        If the process stops at any point, the directory holds either its previous checkpoint or the new one.
        """
        variables = named_variables(self.state)
        data = {key: (variables[key], array) for key, array in values_to_save(self, variables).items()}
        if artifact := artifacts.artifact_name(checkpoint_dir):
            with artifacts.uploading(artifact) as path:
                write_checkpoint(path, data, self.session_state, self._dataloader)
            return
        path = Path(checkpoint_dir).expanduser().resolve()
        write_checkpoint(path, data, self.session_state, self._dataloader)
        self._saved = [*(earlier for earlier in self._saved if earlier != path), path]
        while self.max_checkpoints and len(self._saved) > self.max_checkpoints:
            directory.delete(self._saved.pop(0))

    @names_user_line
    def load_checkpoint(
        self, checkpoint_dir: PathLike, report_missing: ReportMissing = "warn", skip_memmap: bool = False
    ) -> None:
        """Restore the variables, the data loader and `session_state`. An error changes no variable.

        Args:
            checkpoint_dir: A directory, or `wandb://name`.
            report_missing: What to do about keys that only one side has: `"none"`, `"warn"` or `"error"`.
            skip_memmap: Leave memory-mapped variables as they are.
        """
        variables = named_variables(self.state)
        with directory.reading(artifacts.local_directory(checkpoint_dir)) as (root, manifest):
            checkpoint = Checkpoint(root, manifest)
            files = checkpoint.variable_files(variables)
            if skip_memmap:
                skipped = {key for key, variable in variables.items() if variable.memmap is not None}
                variables = {key: variable for key, variable in variables.items() if key not in skipped}
                files = {key: file for key, file in files.items() if key not in skipped}
            absences = {**_one_sided(variables, files), "files lost since saving": checkpoint.lost_files()}
            _report(report_missing, f"the checkpoint in {checkpoint_dir}", absences)
            data = checkpoint.read_variables(files, {key: v for key, v in variables.items() if key in files})
            session_state = checkpoint.session_state()
            if self._dataloader is not None:
                self._dataloader.resume(filename=str(checkpoint.dataloader_file()))
            self._restore(data)
        self.session_state = session_state

    def save_weights(self, path: PathLike, *, metadata: Mapping[str, str] | None = None) -> Path:
        """`popxl_addons.save_weights` for all of `state`."""
        return weights.save_weights(self, self.state, path, metadata=metadata)

    def load_weights(
        self, source: PathLike | weights.Named, strict: bool = True, **options: Any
    ) -> weights.WeightsReport:
        """`popxl_addons.load_weights` for all of `state`."""
        return weights.load_weights(self, self.state, source, strict, **options)
