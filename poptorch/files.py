"""An executor in a file, from which it is compiled again.

The file is a zip archive:

| Member | Holds |
|---|---|
| `manifest.json` | The format and its version, whether it trains, the batching factors and the random state |
| `call.pickle` | The compiled call's arguments, with a shape and a dtype in place of each tensor |
| `options.pickle` | The options |
| `model.pt` | Optional. By `torch.save`: the module, the optimiser, and what only the device knew |
"""

from __future__ import annotations

import io
import json
import os
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from poptorch.enums import ConnectionType
from poptorch.errors import Error, require
from poptorch.options import Options
from popxl.extending import PathLike, replacing_file

if TYPE_CHECKING:
    from poptorch.executable import Executable
    from poptorch.executor import PoplarExecutor

_FORMAT, _VERSION = "popxl poptorch executor", 1
_MANIFEST, _CALL, _OPTIONS, _MODEL = "manifest.json", "call.pickle", "options.pickle", "model.pt"


class _CallPickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        is_tensor = isinstance(value, torch.Tensor)
        return (tuple(value.shape), str(value.dtype).removeprefix("torch.")) if is_tensor else None


class _CallUnpickler(pickle.Unpickler):
    def persistent_load(self, description: Any) -> torch.Tensor:
        shape, dtype = description
        return torch.zeros(shape, dtype=getattr(torch, dtype))


def _file_at(filename: PathLike) -> Path:
    path = Path(filename).expanduser()
    return path / "model.poptorch" if path.is_dir() or os.fspath(filename).endswith(os.sep) else path


def _step_of(executor: PoplarExecutor) -> dict[str, Any]:
    """What decides how the saved arguments are read."""
    options = executor.options
    return {
        "training": executor._updates is not None,
        "device_iterations": options.device_iterations,
        "gradient_accumulation": options.Training.gradient_accumulation,
        "replication_factor": options.replication_factor,
    }


def save(
    executor: PoplarExecutor,
    executable: Executable,
    filename: PathLike,
    export_model: bool,
    save_rng_state: bool,
) -> None:
    """Write the file. One that is there already stays whole until the new one is."""
    path = _file_at(filename)
    path.parent.mkdir(parents=True, exist_ok=True)
    manifest = {"format": _FORMAT, "version": _VERSION, "step": _step_of(executor)}
    manifest["rng_state"] = executor.rng_state if save_rng_state else None
    with replacing_file(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest))
        archive.writestr(_OPTIONS, pickle.dumps(executor.options))
        advice = "Its arguments must be picklable"
        try:
            with archive.open(_CALL, "w", force_zip64=True) as member:
                _CallPickler(member).dump(tuple(executable.call.as_made()))
            advice = (
                "Define the module's classes and hooks at the top level of a file, or pass export_model=False"
            )
            if export_model:
                with archive.open(_MODEL, "w", force_zip64=True) as member, executable.modes_restored():
                    torch.save(_model_of(executor, executable), member)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise Error(f"the executor cannot be saved: {error}. {advice}") from error


def _model_of(executor: PoplarExecutor, executable: Executable) -> dict[str, Any]:
    program, updates, buffers = executable.program, executor._updates, {}
    executor.copyWeightsToHostIfNeeded()
    if updates is None and program.is_attached:  # inference leaves the buffers that it writes on the device
        executable.weights.before_run()
        buffers = {name: t.clone() for name, t in program.read_weights(program.changing).items()}
    return {
        "module": executor._model,
        "buffers": buffers,
        "groupings": executor._groupings.by_name,
        "optimizer": executor._optimizer,
        "updates": updates and updates.saved(),
    }


class SavedExecutor:
    """A file's contents. Nothing is unpickled before the manifest and the checksums have passed."""

    def __init__(self, filename: PathLike, with_model: bool) -> None:
        self._path = path = _file_at(filename)
        wanted = (_CALL, _OPTIONS, _MODEL) if with_model else (_CALL,)
        try:
            with zipfile.ZipFile(path) as archive:
                manifest = json.loads(archive.read(_MANIFEST))
                if manifest["format"] != _FORMAT:
                    raise ValueError(f"its format is {manifest['format']!r}")
                if (version := manifest["version"]) != _VERSION:
                    raise Error(
                        f"{path} has version {version} of the format, but this popxl reads {_VERSION}"
                    )
                require(
                    _MODEL in archive.namelist() or not with_model,
                    f"{path} was saved with export_model=False. Wrap the model yourself, and call loadExecutable",
                )
                self._step, self._rng_state = dict(manifest["step"]), manifest["rng_state"]
                self._members = {name: io.BytesIO(archive.read(name)) for name in wanted}
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
            raise Error(
                f"{path} is damaged, or is not a file that this poptorch has saved: {error}"
            ) from None

    def executor(
        self, kind: type[PoplarExecutor], edit_options: Callable[[Options], object] | None
    ) -> PoplarExecutor:
        """The executor that was saved, compiled."""
        options = self._unpickled(_OPTIONS, pickle.load).clone()
        if options.connection_type == ConnectionType.Never:
            options.connectionType(ConnectionType.Always)
        if edit_options is not None:
            edit_options(options)
        saved = self._unpickled(_MODEL, lambda member: torch.load(member, weights_only=False))
        module = saved["module"]
        weights = dict(module.named_parameters()) | dict(module.named_buffers())
        for name, value in saved["buffers"].items():
            weights[name].detach().copy_(value)
        executor = kind(module, options, self._step["training"], saved["optimizer"])
        executor._groupings.by_name.update(saved["groupings"])
        if executor._updates is not None:
            executor._updates.restore(saved["updates"])
        self._compile(executor)
        return executor

    def load_into(self, executor: PoplarExecutor) -> None:
        """Compile an executor, with its own weights, for the call that was saved."""
        for name, value in _step_of(executor).items():
            if (saved := self._step.get(name)) != value:
                raise Error(
                    f"{self._path} was saved with {name}={saved}, but this executor has {name}={value}"
                )
        executor.copyWeightsToHostIfNeeded()
        executor._release()
        self._compile(executor)

    def _compile(self, executor: PoplarExecutor) -> None:
        args, kwargs = self._unpickled(_CALL, lambda member: _CallUnpickler(member).load())
        executor.compile(*args, **kwargs)
        if self._rng_state is not None:
            executor.rng_state = self._rng_state

    def _unpickled(self, name: str, read: Callable[[io.BytesIO], Any]) -> Any:
        try:
            return read(self._members.pop(name))
        except (ImportError, AttributeError, pickle.UnpicklingError) as error:
            raise Error(f"{self._path} needs the classes that it was saved with: {error}") from error
