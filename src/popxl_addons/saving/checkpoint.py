"""The files of a checkpoint: one for each variable, the session's own state and the data loader's."""

from __future__ import annotations

import json
import math
import shutil
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from popxl.tensor import Variable
from popxl.utils import Array
from popxl_addons.saving import directory
from popxl_addons.saving.directory import MODEL, SESSION_INFO, CheckpointError, Manifest
from popxl_addons.saving.durable import staging, sync

DATALOADER = "dataloader.bin"

_LONGEST_STEM = 255 - len(".npz")  # bytes, on most file systems

# What NumPy and zipfile raise for bytes that are not an array.
_UNREADABLE = (
    ValueError,
    EOFError,
    OSError,
    RuntimeError,
    MemoryError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"the session's state is saved as JSON, which cannot hold {value!r}")


def _raw_name(variable: Variable) -> str | None:
    """Where a checkpoint keeps a variable that is one whole mapped file."""
    mapped = variable.memmap
    if mapped is None or not mapped.filename or mapped.offset or variable.shape_retrieved != mapped.shape:
        return None
    file = Path(mapped.filename)
    is_whole = file.suffix != ".npz" and file.is_file() and file.stat().st_size == mapped.nbytes
    return f"{MODEL}/{file.name}" if is_whole else None


def _stem(key: str) -> str:
    """The key, or if that is too long to name a file, its start and a checksum. The manifest has all of it."""
    encoded = key.encode()
    if len(encoded) <= _LONGEST_STEM:
        return key
    return f"{encoded[:100].decode(errors='ignore')}~{zlib.crc32(encoded):08x}"


def _write_variable(root: Path, key: str, variable: Variable, data: Array) -> str:
    if (raw := _raw_name(variable)) and not (root / raw).exists():
        data.tofile(root / raw)
        return raw
    stem = _stem(key)
    while (root / (name := f"{MODEL}/{stem}.npz")).exists():  # on some file systems, "W" is "w"
        stem += "~"
    # np.savez would mistake the keys "file" and "allow_pickle" for its own arguments.
    with (
        zipfile.ZipFile(root / name, "w") as archive,
        archive.open(f"{key}.npy", "w", force_zip64=True) as file,
    ):
        np.lib.format.write_array(file, np.asarray(data), allow_pickle=False)
    return name


def write_checkpoint(
    path: Path, data: Mapping[str, tuple[Variable, Array]], session_state: Mapping[str, Any], dataloader: Any
) -> None:
    """Replace the checkpoint in `path`, all at once."""
    info = json.dumps(session_state, default=_plain, indent=1)
    with directory.writing(path) as (root, variables):
        for key, (variable, array) in data.items():
            file = _write_variable(root, key, variable, array)
            variables[key] = {"file": file, "type": _described(array.dtype, array.shape)}
        (root / SESSION_INFO).write_text(info + "\n")
        if dataloader is not None:
            dataloader.save(str(root / DATALOADER))


def _read_array(path: Path) -> Array:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
            if len(members) != 1:
                raise ValueError(f"it holds {len(members)} arrays, not one")
            with archive.open(members[0]) as file:
                array: Array = np.lib.format.read_array(file, allow_pickle=False)
    except _UNREADABLE as error:
        raise CheckpointError(f"{path} is cut short, damaged or not an array of numbers: {error}") from None
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _described(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    return f"{dtype.names[0] if dtype.names else dtype.name}{list(shape)}"


class Checkpoint:
    """The files of one save, for as long as `directory.reading` holds them still."""

    def __init__(self, root: Path, manifest: Manifest | None) -> None:
        self._root, self._manifest = root, manifest

    def variable_files(self, variables: Mapping[str, Variable]) -> dict[str, str]:
        """The file of each key that has one. Without a manifest, only `variables` can tell whose a raw one is."""
        if self._manifest is not None:
            files = self._manifest.variable_files
        else:
            archives = (path for path in self._root.glob(f"{MODEL}/*.npz") if not path.name.startswith("."))
            files = {key: name for key, variable in variables.items() if (name := _raw_name(variable))}
            files |= {path.stem: f"{MODEL}/{path.name}" for path in sorted(archives)}
        return {key: name for key, name in files.items() if (self._root / name).is_file()}

    def lost_files(self) -> list[str]:
        """The files that were saved and are no longer there."""
        listed = self._manifest.files if self._manifest else ()
        return [name for name in listed if not (self._root / name).is_file()]

    def _verified(self, name: str) -> Path:
        if self._manifest is not None and name in self._manifest.files:
            self._manifest.verify(self._root, name)
        return self._root / name

    def read_variables(
        self, files: Mapping[str, str], variables: Mapping[str, Variable]
    ) -> dict[Variable, Array]:
        """The data for each of `variables`, or an error that lists all that do not fit."""
        data, misfits = {}, []
        for key, variable in variables.items():
            path, dtype = self._verified(files[key]), np.dtype(variable.dtype.as_numpy())
            wanted = _described(dtype, variable.shape_on_host)
            if path.suffix == ".npz":
                data[variable] = _read_array(path)
                found = _described(data[variable].dtype, data[variable].shape)
            else:
                found = self._raw_type(key, path, dtype, variable.shape_on_host)
                if found == wanted:
                    data[variable] = np.memmap(path, dtype, "r", shape=variable.shape_on_host)
            if found not in (wanted, _described(dtype, variable.shape_retrieved)):
                misfits.append(f"\n  {key} is {found} in the checkpoint, but {wanted} in the session")
        if misfits:
            raise CheckpointError(f"the checkpoint in {self._root} does not fit:{''.join(misfits)}")
        return data

    def _raw_type(self, key: str, path: Path, dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
        """A raw file does not say what it holds, so without a manifest only its size can be checked."""
        size = path.stat().st_size
        if size != dtype.itemsize * math.prod(shape):
            return f"{size} raw bytes"
        recorded = self._manifest.variables[key].get("type") if self._manifest else None
        return str(recorded or _described(dtype, shape))

    def session_state(self) -> dict[str, Any]:
        """What the session kept about itself. People edit this file, so its checksum is not compared."""
        path = self._root / SESSION_INFO
        state = directory.read_json(path) if path.exists() else {"steps": 0}
        if not isinstance(state.get("steps", 0), int | float):
            raise CheckpointError(f"the steps in {path} must be a number, not {state['steps']!r}")
        return state

    def dataloader_file(self) -> Path:
        """The path for the data loader's `resume`, once everything that its `save` wrote has been checked."""
        if self._manifest is not None:
            others = {SESSION_INFO, *self._manifest.variable_files.values(), *self.lost_files()}
            for name in self._manifest.files.keys() - others:
                self._verified(name)
        return self._root / DATALOADER

    def copy_raw_files(self, target: Path) -> None:
        """Put the files of memory-mapped variables in `target`."""
        if self._manifest is not None:
            names = list(self._manifest.variable_files.values())
        else:
            names = [f"{MODEL}/{path.name}" for path in self._root.glob(f"{MODEL}/*.npy")]
        sources = [self._verified(name) for name in names if not name.endswith(".npz")]
        with staging(target) as scratch:
            for source in sources:
                shutil.copyfile(source, scratch / source.name)
                sync(scratch / source.name)
            for source in sources:
                (scratch / source.name).replace(target / source.name)
            sync(target)
