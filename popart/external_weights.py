"""Initializers that are saved in files of their own, and written back there.

In memory a tensor has its data, unless a session keeps that apart. One with `data_location` EXTERNAL is saved in the
file that it names. Any other may still name the file that it came from: such a file is another tool's, and is never
written.
"""

from __future__ import annotations

import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import TensorProto, numpy_helper

from popxl.errors import CoreError, ModelImportError, RunError
from popxl.extending import PathLike, locked, replacing_file
from popxl.importers.onnx import OnnxModel
from popxl.utils import Array

# In a model's metadata, before a relative location that is written back. The value is the file's absolute path.
_KEY = "__external_weights::"
_FOLDERS_VARIABLE = "POPXL_EXTERNAL_DATA_PATH"

_chosen: set[Path] = set()  # the files that this program has named, which a model may therefore name too


class Place(NamedTuple):
    """Where a tensor's bytes begin."""

    file: Path
    offset: int


def _real(path: PathLike) -> Path:
    return Path(os.path.realpath(path))


def _fields(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _set_fields(tensor: TensorProto, **fields: object) -> None:
    del tensor.external_data[:]
    for key, value in fields.items():
        tensor.external_data.add(key=key, value=str(value))


def _paths(proto: onnx.ModelProto) -> dict[str, str]:
    return {e.key.removeprefix(_KEY): e.value for e in proto.metadata_props if e.key.startswith(_KEY)}


def _set_paths(proto: onnx.ModelProto, paths: Mapping[str, object]) -> None:
    others = {e.key: e.value for e in proto.metadata_props if not e.key.startswith(_KEY)}
    onnx.helper.set_model_props(proto, others | {_KEY + key: str(path) for key, path in paths.items()})


def _mark(tensor: TensorProto, location: object, offset: int) -> None:
    _set_fields(tensor, location=location, length=len(tensor.raw_data), offset=offset)
    tensor.data_location = TensorProto.EXTERNAL


def is_external(tensor: TensorProto) -> bool:
    """Whether a tensor in memory is saved in a file of its own. It is not, once an edit has changed its size."""
    is_marked = tensor.data_location == TensorProto.EXTERNAL
    return is_marked and _fields(tensor).get("length") == str(len(tensor.raw_data))


def _places(proto: onnx.ModelProto) -> dict[str, Place]:
    paths = _paths(proto)
    named = {tensor.name: _fields(tensor) for tensor in proto.graph.initializer if tensor.external_data}
    return {
        name: Place(_real(paths.get(fields["location"], fields["location"])), int(fields.get("offset") or 0))
        for name, fields in named.items()
    }


def _own_file(tensor: TensorProto, model_path: Path | None, paths: Mapping[str, str]) -> Path | None:
    """The file that a tensor is written back to, if any. ONNX allows no absolute location, so those are PopART's."""
    location = _fields(tensor).get("location", "")
    if "\0" in location + paths.get(location, "") or not (os.path.isabs(location) or location in paths):
        return None
    folders = [] if model_path is None else [model_path.parent, _real(model_path).parent]
    beside = [folder / location for folder in folders if (folder / location).exists()]
    file = _real(beside[0] if beside else paths.get(location, location))
    folders += map(Path, filter(None, os.environ.get(_FOLDERS_VARIABLE, "").split(os.pathsep)))
    if file not in _chosen and not any(file.is_relative_to(_real(folder)) for folder in folders):
        raise ModelImportError(
            f"the data of {tensor.name!r} is in {file}, which is outside the model's folder. Give the path of a "
            f"model beside it or, if you trust the model, set {_FOLDERS_VARIABLE}={file.parent}"
        )
    return file


def read_initializers(
    proto: onnx.ModelProto, model_path: Path | None, apart: dict[str, Array] | None
) -> None:
    """Read the main graph's initializers into the model, or else into `apart`. Each location becomes absolute."""
    paths, empty = _paths(proto), onnx.ModelProto()
    for tensor in proto.graph.initializer:
        if tensor.data_location != TensorProto.EXTERNAL or tensor.HasField("raw_data"):
            del tensor.external_data[:]
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.ClearField("data_location")
            continue
        fields, own = _fields(tensor), _own_file(tensor, model_path, paths)
        if own is not None:
            _set_fields(tensor, **fields | {"location": own.name})
        value = OnnxModel(empty, own or model_path).read(tensor)
        if apart is None:
            tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))
        else:
            apart[tensor.name] = value
            tensor.CopyFrom(TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type))
        if own is not None:
            _mark(tensor, own, int(fields.get("offset") or 0))
        elif model_path is not None:
            _set_fields(
                tensor, location=model_path.parent / fields["location"], offset=fields.get("offset", 0)
            )
    _set_paths(proto, {})


def strip_initializers(proto: onnx.ModelProto, folder: Path | None) -> None:
    """Drop the data of the external initializers. Files in the model's folder get relative names, to move with it."""
    paths, places = {}, _places(proto)
    for tensor in filter(is_external, proto.graph.initializer):
        (file, offset), location = places[tensor.name], _fields(tensor)["location"]
        if folder is not None:
            location = (file.relative_to(folder) if file.is_relative_to(folder) else file).as_posix()
        if not os.path.isabs(location):
            paths[location] = file
        _mark(tensor, location, offset)
        tensor.ClearField("raw_data")
    _set_paths(proto, paths)


def files_of(proto: onnx.ModelProto) -> dict[Path, list[TensorProto]]:
    """The external initializers in each file."""
    files, places = defaultdict(list), _places(proto)
    for tensor in filter(is_external, proto.graph.initializer):
        files[places[tensor.name].file].append(tensor)
    return files


def save_initializers(proto: onnx.ModelProto, ids: Iterable[str], filename: PathLike) -> None:
    """Replace a file with the bytes of these initializers, in order, and mark them as saved there."""
    if isinstance(ids, str):
        raise TypeError(f"ids must be a list of tensor ids: use [{ids!r}]")
    file, location = _real(filename), os.fspath(filename)
    model = OnnxModel(proto)
    stored, chosen = {tensor.name: tensor for tensor in proto.graph.initializer}, {}
    for id in ids:
        if id not in stored or stored[id].data_type == TensorProto.STRING:
            raise CoreError(f"{id!r} is not an initializer of numbers, so it cannot be saved externally")
        if is_external(stored[id]) or id in chosen:
            raise CoreError(f"{id!r} already has an external location")
        chosen[id] = numpy_helper.from_array(model.read(stored[id]), id)
    if not file.parent.is_dir() or file.is_dir():
        cause = "that is a directory" if file.is_dir() else f"the directory {file.parent} does not exist"
        raise CoreError(f"the initializers cannot be saved in {location!r}, because {cause}")
    with replacing_file(file) as draft, draft.open("wb") as output:
        output.writelines(tensor.raw_data for tensor in chosen.values())
    _chosen.add(file)
    for name, place in _places(proto).items():
        if place.file == file:  # its bytes are overwritten, so the model must hold them again
            stored[name].ClearField("external_data")
            stored[name].ClearField("data_location")
    if not os.path.isabs(location):
        location = str(file) if _paths(proto).get(location, str(file)) != str(file) else location
        _set_paths(proto, _paths(proto) | {location: file})
    offset = 0
    for id, tensor in chosen.items():
        stored[id].CopyFrom(tensor)
        _mark(stored[id], location, offset)
        offset += len(tensor.raw_data)


class ExternalWeights:
    """Where a session saves each tensor that has a file of its own."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self._places = _places(proto)
        self._written = {
            tensor.name for tensor in proto.graph.initializer if tensor.data_location == TensorProto.EXTERNAL
        }

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Keep other processes, such as the job's other instances, from saving in the same files meanwhile."""
        with ExitStack() as held:
            for folder in filter(Path.is_dir, sorted({self._places[id].file.parent for id in self._written})):
                held.enter_context(locked(folder))
            yield

    def mark(self, proto: onnx.ModelProto, owners: Mapping[str, str]) -> None:
        """Mark the tensors of a model that is to be saved. State goes at the end of its owner's file, by id."""
        stored, ends = (
            {tensor.name: tensor for tensor in proto.graph.initializer},
            defaultdict[Path, int](int),
        )
        spans: dict[Place, bytes] = {}
        appended = {
            id: self._places[owner].file
            for id, owner in owners.items()
            if owner in self._written and id not in self._written
        }
        for id in sorted(self._written):
            place, data = self._places[id], stored[id].raw_data
            size = place.file.stat().st_size if place.file.exists() else 0
            ends[place.file] = max(ends[place.file], size, place.offset + len(data))
            if data and spans.setdefault(place, data) != data:  # two shared their bytes, but now differ
                appended[id] = place.file
        for id, file in sorted(appended.items()):
            self._places[id] = Place(file, ends[file])
            self._written.add(id)
            ends[file] += len(stored[id].raw_data)
        for id in self._written:
            _mark(stored[id], *self._places[id])

    def move(self, old: PathLike, new: PathLike) -> None:
        """Copy a file, and save its tensors in the copy from now on."""
        source, target = _real(old), _real(new)
        moved = [name for name, place in self._places.items() if place.file == source]
        subject = f"the weights cannot move from {os.fspath(old)!r} to {os.fspath(new)!r}"
        if not source.is_file():
            raise RunError(f"{subject}: the file {os.fspath(old)!r} does not exist")
        if os.path.lexists(new):
            raise RunError(f"{subject}: the file {os.fspath(new)!r} already exists")
        if not moved:
            used = sorted({str(place.file) for place in self._places.values()})
            raise RunError(f"{subject}: no initializer is saved in the first. The files in use are {used}")
        with replacing_file(target) as draft:
            shutil.copyfile(source, draft)
        _chosen.add(target)
        self._places |= {name: Place(target, self._places[name].offset) for name in moved}
        self._written.update(moved)


def write_draft(draft: Path, file: Path, tensors: Iterable[TensorProto]) -> None:
    """Fill a draft with a file's bytes, and the tensors' over them. What other models keep there stays."""
    if file.exists():
        shutil.copyfile(file, draft)
    with draft.open("r+b" if draft.exists() else "wb") as output:
        for tensor in tensors:
            output.seek(int(_fields(tensor)["offset"]))
            output.write(tensor.raw_data)
