"""Reads and writes arrays by name as safetensors, in one file or in Hugging Face's shards."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
import safetensors

import popxl
from popxl.dtype_sets import numeric_dtype
from popxl.extending import release_pages, replacing_file, spilled
from popxl.utils import Array, downcast_np_dtypes
from popxl_addons._shared import write_bytes

if TYPE_CHECKING:
    from popxl_addons.weights import WeightsReport

VERSION_KEY, VERSION = "popxl_weights_version", 1
DEFAULT_NAME = "model.safetensors"

_HEADER_START = 8
_DATA_ALIGNMENT = 64  # a cache line, for kernels that read the file in place
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "C64": "<c8",
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}
_CODES = {np.dtype(dtype): code for code, dtype in _DTYPES.items()}


class WeightsError(ValueError):
    """A file of weights is damaged, or does not fit the variables. Nothing was loaded.

    Attributes:
        report: What did not fit, if that was the fault.
    """

    report: WeightsReport | None = None


def with_standard_dtype(array: Array) -> Array:
    """A view of float8 data in the type that other libraries know. Other arrays are returned as they are."""
    return array.view(numeric_dtype(popxl.dtype.as_dtype(array))) if array.dtype.names else array


class _File:
    """One file. The library checks it, but its NumPy reader lacks float8, so the arrays are cut out here."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"there is no file of weights at {path}")
        try:
            with safetensors.safe_open(path, "numpy") as checked:
                version = (checked.metadata() or {}).get(VERSION_KEY, "1")
        except safetensors.SafetensorError as error:
            raise WeightsError(f"{path} {_diagnosis(path, error)}") from None
        if not version.isdecimal() or int(version) > VERSION:
            raise WeightsError(f"{path} has format version {version}, but this popxl reads up to {VERSION}")
        content = np.memmap(path, np.uint8, "r")
        data_start = _HEADER_START + int.from_bytes(content[:_HEADER_START].tobytes(), "little")
        self.path, self._data = path, content[data_start:]
        self.entries = json.loads(content[_HEADER_START:data_start].tobytes())
        self.entries.pop("__metadata__", None)

    def read(self, name: str, mapped: bool) -> Array:
        entry = self.entries[name]
        if entry["dtype"] not in _DTYPES:
            raise WeightsError(f"{name} in {self.path} has the type {entry['dtype']}, which cannot be read")
        start, end = entry["data_offsets"]
        raw, dtype, shape = self._data[start:end], np.dtype(_DTYPES[entry["dtype"]]), tuple(entry["shape"])
        if not mapped:
            copy: Array = np.array(raw).view(dtype).reshape(shape)
            release_pages(raw)
            return copy
        array: Array = (spilled(raw) if raw.ctypes.data % dtype.alignment else raw).view(dtype).reshape(shape)
        # A variable refuses an np.memmap that it would have to convert.
        return np.asarray(array) if dtype in downcast_np_dtypes or entry["dtype"].startswith("F8") else array


def _diagnosis(path: Path, error: Exception) -> str:
    if path.suffix in _PICKLES:
        return "looks like a pickle, which is never opened because it can run code. Convert it to safetensors"
    with path.open("rb") as file:
        if b"git-lfs" in file.read(64):
            return "is only a pointer to the weights: run `git lfs pull`"
    return f"is cut short, damaged or not safetensors: {error}"


def _main_file(directory: Path) -> Path:
    """The file or index that stands for a directory, which may also hold variants such as an fp16 copy."""
    for name in (DEFAULT_NAME, f"{DEFAULT_NAME}.index.json"):
        if (directory / name).exists():
            return directory / name
    for pattern in ("[!.]*.safetensors.index*.json", "[!.]*.safetensors"):
        found = sorted(directory.glob(pattern))
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(path.name for path in found)
            raise WeightsError(
                f"{directory} has no {DEFAULT_NAME} or index of it. Name one of its files: {names}"
            )
    pickles = any(path.suffix in _PICKLES for path in directory.iterdir())
    hint = ". Its pickles are never opened, because they can run code" if pickles else ""
    raise FileNotFoundError(f"there are no safetensors files in {directory}{hint}")


def _is_index(path: Path) -> bool:
    """Weights may have been saved under any name. Unlike text, they start with a length whose high half is 0."""
    if path.suffix != ".json":
        return False
    with path.open("rb") as file:
        return not file.read(_HEADER_START).endswith(bytes(4))


def _shards(index: Path) -> dict[str, _File]:
    try:
        shard_of = dict(json.loads(index.read_bytes())["weight_map"])
        outside = [
            shard for shard in shard_of.values() if Path(shard).is_absolute() or ".." in Path(shard).parts
        ]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise WeightsError(f"{index} is cut short, damaged or not an index of shards: {error!r}") from None
    if outside:
        raise WeightsError(f"{index} names a shard outside its directory: {outside[0]}")
    files = {shard: _File(index.parent / shard) for shard in dict.fromkeys(shard_of.values())}
    for name, shard in shard_of.items():
        if name not in files[shard].entries:
            raise WeightsError(f"{index} says that {name} is in {shard}, but it is not")
    return {name: files[shard] for name, shard in shard_of.items()}


class StoredWeights(Mapping[str, Array]):
    """The arrays of a file, an index of shards or a directory. Each is read when it is asked for."""

    def __init__(self, path: Path, mapped: bool) -> None:
        self._mapped = mapped
        path = _main_file(path) if path.is_dir() else path
        if _is_index(path):
            self._files = _shards(path)
        else:
            file = _File(path)
            self._files = dict.fromkeys(sorted(file.entries), file)

    def __getitem__(self, name: str) -> Array:
        return self._files[name].read(name, self._mapped)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def write_file(path: Path, arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    """Replace the file, all at once."""
    if "__metadata__" in arrays:
        raise ValueError("safetensors keeps the name __metadata__ for itself")
    # Hugging Face's loaders refuse a file whose metadata names no framework.
    metadata = {"format": "pt", **metadata, VERSION_KEY: str(VERSION)}
    if others := [text for pair in metadata.items() for text in pair if not isinstance(text, str)]:
        raise TypeError(f"the keys and values of metadata must be strings, unlike {others[0]!r}")
    # With the widest first, every array is aligned.
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        array = with_standard_dtype(arrays[name])
        if array.dtype not in _CODES:
            raise WeightsError(
                f"{path} could not be written: {name} is {array.dtype}, which safetensors lacks"
            )
        start, end = end, end + array.nbytes
        header[name] = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": (start, end)}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-(_HEADER_START + len(text)) % _DATA_ALIGNMENT)
    with replacing_file(path) as draft:
        try:
            with draft.open("wb") as file:
                file.write(len(text).to_bytes(_HEADER_START, "little") + text)
                for name in names:
                    write_bytes(file, arrays[name])
        except OSError as error:
            raise WeightsError(f"{path} could not be written: {error.strerror}") from None
