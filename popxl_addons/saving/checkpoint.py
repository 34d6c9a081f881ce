"""The files of a checkpoint: one for each variable, the session's own state and the data loader's."""

from __future__ import annotations

import json
import math
import re
import shutil
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from popxl.extending import is_one_instances_rows, mapped_bytes, replacing_files, spilled
from popxl.tensor import Variable
from popxl.utils import Array
from popxl_addons._shared import logger, write_bytes
from popxl_addons.saving import directory
from popxl_addons.saving.directory import MANIFEST, MODEL, SESSION_INFO, CheckpointError, Manifest, Stamp
from popxl_addons.saving.file_names import escaped, folded, hashed, is_stem, unescaped
from popxl_addons.saving.matching import ONE_INSTANCES_ROWS, ReportMissing, check_keys, fitted, writable

DATALOADER = "dataloader.bin"
ROUNDING_STATE = "popxl.rounding_state"  # a key beside those of the session's state

_LONGEST_MEMBER = 2**16 - 1 - len(".npy")  # bytes, in a zip file

_LOCAL_HEADER = struct.Struct("<26xHH")  # of a member, which ends with the lengths of two fields that follow

# An .npy file cannot name bfloat16, so the bits go in a field of that name, as those of float8 do.
_STORED_BFLOAT16 = np.dtype([("bfloat16", np.uint16)])

# Each archive's comment. It reveals a loss even if the manifest is among the lost files.
_COMMENT = "one of %d variables of a popxl checkpoint"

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


def _write_variable(
    root: Path, key: str, variable: Variable, data: Array, taken: set[str], count: int
) -> str:
    """Returns the file's name, which is not among the `taken` ones on any file system."""
    raw = _raw_name(variable)
    if raw and folded(raw) not in taken and data.shape == variable.shape_on_host:
        with (root / raw).open("wb") as output:
            write_bytes(output, data)
        return raw
    member = escaped(key)
    name = f"{MODEL}/{member}.npz"
    if not is_stem(member) or folded(name) in taken:
        name = f"{MODEL}/{hashed(key)}.npz"
    if len(member.encode()) > _LONGEST_MEMBER:
        member = hashed(key)
    # np.savez would mistake the keys "file" and "allow_pickle" for its own arguments.
    with (
        zipfile.ZipFile(root / name, "x") as archive,
        archive.open(f"{member}.npy", "w", force_zip64=True) as file,
    ):
        archive.comment = (_COMMENT % count).encode()
        stored = data.view(_STORED_BFLOAT16) if data.dtype == ml_dtypes.bfloat16 else data
        header = np.lib.format.header_data_from_array_1_0(stored) | {"fortran_order": False}
        np.lib.format.write_array_header_1_0(file, header)
        write_bytes(file, stored)
    return name


def write_checkpoint(
    path: Path, data: Mapping[str, tuple[Variable, Array]], session_state: Mapping[str, Any], dataloader: Any
) -> Stamp:
    """Replace the checkpoint in `path`, all at once."""
    info = json.dumps(session_state, default=_plain, indent=1)

    def fill(root: Path) -> dict[str, Any]:
        variables, taken = {}, set[str]()
        for key, (variable, array) in data.items():
            file = _write_variable(root, key, variable, array, taken, len(data))
            taken.add(folded(file))
            variables[key] = {"file": file, "type": _described(array.dtype, array.shape)}
        (root / SESSION_INFO).write_text(info + "\n")
        if dataloader is not None:
            dataloader.save(str(root / DATALOADER))
        return variables

    return directory.save(path, fill)


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except _UNREADABLE as error:
        raise CheckpointError(f"{path} is cut short, damaged or not an array of numbers: {error}") from None


def _mapped_member(path: Path, archive: zipfile.ZipFile) -> Array | None:
    """A view of the only member's array, if the file holds that as it would lie in memory."""
    (member,) = archive.infolist()
    with archive.open(member) as file:
        if member.compress_type != zipfile.ZIP_STORED or np.lib.format.read_magic(file) != (1, 0):
            return None
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        start, size = file.tell(), math.prod(shape) * dtype.itemsize
        if (
            is_fortran
            or dtype.hasobject
            or not dtype.isnative
            or not size
            or start + size != member.file_size
        ):
            return None
        while file.read(1 << 20):  # which compares the checksum at the end
            pass
    with path.open("rb") as whole:
        whole.seek(member.header_offset)
        start += sum(_LOCAL_HEADER.unpack(whole.read(_LOCAL_HEADER.size))) + whole.tell()
        if start + size > path.stat().st_size:
            raise EOFError("its array ends after the file does")
        return mapped_bytes(whole, start, size).view(dtype).reshape(shape)


def _read_array(path: Path) -> Array:
    with _archive(path) as archive:
        members = archive.namelist()
        if len(members) != 1:
            raise ValueError(f"it holds {len(members)} arrays, not one")
        if (array := _mapped_member(path, archive)) is None:
            with archive.open(members[0]) as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
            array = spilled(array.astype(array.dtype.newbyteorder("="), copy=False))
    return array.view(ml_dtypes.bfloat16) if array.dtype == _STORED_BFLOAT16 else array


def _described(dtype: np.dtype[Any], shape: tuple[int, ...]) -> str:
    return f"{dtype.names[0] if dtype.names else dtype.name}{list(shape)}"


class Checkpoint:
    """The files of one save, for as long as `directory.reading` holds them still. It must have all of them."""

    def __init__(self, root: Path, manifest: Manifest | None) -> None:
        self._root, self._manifest = root, manifest
        if manifest is None:
            self._files = self._unlisted_archives()
        else:
            manifest.verify_all_present(root)
            self._files = {key: str(entry["file"]) for key, entry in manifest.variables.items()}

    def _unlisted_archives(self) -> dict[str, str]:
        """The file of each key, with no manifest to tell."""
        files, saved = {}, 0
        paths = sorted(self._root.glob(f"{MODEL}/[!.]*"))
        for path in (path for path in paths if path.suffix == ".npz"):
            with _archive(path) as archive:
                stem = "".join(archive.namelist()).removesuffix(".npy") if "~" in path.stem else path.stem
                if counted := re.fullmatch(_COMMENT.replace("%d", r"(\d{1,9})").encode(), archive.comment):
                    saved = max(saved, int(counted[1]))
            files[unescaped(stem)] = f"{MODEL}/{path.name}"
        if len(paths) < saved:
            lost = f"{saved - len(paths)} of its {saved} variables"
            raise CheckpointError(
                f"the checkpoint in {self._root} has lost {MANIFEST} and {lost}, so nothing was loaded. "
                "Copy it again, or resume from an earlier one"
            )
        return files

    def _verified(self, name: str) -> Path:
        if self._manifest is not None and name in self._manifest.files:
            self._manifest.verify(self._root, name)
        return self._root / name

    def read_variables(
        self, variables: Mapping[str, Variable], report_missing: ReportMissing, skip_memmap: bool
    ) -> dict[Variable, Array]:
        """The data to write to `variables`, or an error that lists all that do not fit."""
        files = dict(self._files)
        for key, variable in variables.items():
            # Without a manifest, only a variable can tell whose a raw file is.
            if self._manifest is None and (raw := _raw_name(variable)) and (self._root / raw).is_file():
                files.setdefault(key, raw)
        mapped = {key for key, variable in variables.items() if skip_memmap and variable.memmap is not None}
        wanted = {key: variable for key, variable in variables.items() if key in files or key not in mapped}
        check_keys(report_missing, f"the checkpoint in {self._root}", wanted or variables, files)
        data, misfits = {}, []
        for key, variable in wanted.items():
            if key in files and (key not in mapped or files[key].endswith(".npz")):
                read = self._read(key, self._verified(files[key]), variable)
                if isinstance(read, str):
                    misfits.append(f"\n  {key} {read}")
                else:
                    data[variable] = read
        if misfits:
            raise CheckpointError(f"the checkpoint in {self._root} does not fit:{''.join(misfits)}")
        return writable(data)

    def _read(self, key: str, path: Path, variable: Variable) -> Array | str:
        """The data, or why it does not fit."""
        dtype = np.dtype(variable.dtype.as_numpy())
        wanted = _described(dtype, variable.shape_on_host)
        if path.suffix == ".npz":
            saved = _read_array(path)
            if is_one_instances_rows(variable, saved):
                return ONE_INSTANCES_ROWS
            array, found = fitted(variable, saved), _described(saved.dtype, saved.shape)
            if array.dtype == dtype and array.shape in (variable.shape_on_host, variable.shape_retrieved):
                return array
        elif (found := self._raw_type(key, path, dtype, variable.shape_on_host)) == wanted:
            return np.memmap(path, dtype, "r", shape=variable.shape_on_host)
        return f"is {found} in the checkpoint, but {wanted} in the session"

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
        if not path.exists():
            logger.warning(
                "the checkpoint in %s has no %s, so its steps start from 0", self._root, SESSION_INFO
            )
            return {"steps": 0}
        state = directory.read_json(path)
        if not isinstance(state.get("steps", 0), int | float):
            raise CheckpointError(f"the steps in {path} must be a number, not {state['steps']!r}")
        rounding = state.get(ROUNDING_STATE, [0, 0])
        if not isinstance(rounding, list) or [type(number) for number in rounding] != [int, int]:
            raise CheckpointError(f"{ROUNDING_STATE} in {path} must be two integers, not {rounding!r}")
        return state

    def dataloader_file(self) -> Path:
        """The path for the data loader's `resume`, once everything that its `save` wrote has been checked."""
        if self._manifest is not None:
            others = {SESSION_INFO, *self._files.values()}
            for name in self._manifest.files.keys() - others:
                self._verified(name)
        return self._root / DATALOADER

    def copy_raw_files(self, target: Path) -> None:
        """Put the files of memory-mapped variables in `target`."""
        if self._manifest is not None:
            names = list(self._files.values())
        else:
            names = [f"{MODEL}/{path.name}" for path in self._root.glob(f"{MODEL}/*.npy")]
        sources = [self._verified(name) for name in names if not name.endswith(".npz")]
        with replacing_files(target) as drafts:
            for source in sources:
                shutil.copyfile(source, drafts.new(target / source.name))
