"""Reads the tensors that a model keeps in other files. A model can name only files in its own folder."""

from __future__ import annotations

import os
from pathlib import Path, PureWindowsPath

from onnx import TensorProto

from popxl.errors import ModelImportError
from popxl.extending import mapped_bytes, spilled
from popxl.utils import Array

LFS_POINTER = b"version https://git-lfs"


def read_external(tensor: TensorProto, model_path: Path | None, size: int) -> Array:
    """A `spilled` copy of the `size` bytes of a tensor whose data is external."""
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = fields.get("location", "")
    subject = f"the data of {tensor.name!r} is in {location!r}"
    if model_path is None:
        raise ModelImportError(
            f"{subject}, beside the model's file: give that file's path instead of the model"
        )
    path = _located(location, model_path, subject)
    offset, length = fields.get("offset") or "0", fields.get("length") or "0"
    if not (offset.isdecimal() and length.isdecimal()) or int(length) not in (0, size):
        raise ModelImportError(
            f"{subject} at offset {offset} with length {length}, but its shape needs {size} bytes"
        )
    with path.open("rb") as file:
        # A pointer is long enough to pass for a small tensor.
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise ModelImportError(f"{subject}, which is a Git LFS pointer: run `git lfs pull`")
        if (found := path.stat().st_size) < int(offset) + size:
            raise ModelImportError(
                f"{subject} up to byte {int(offset) + size}, but that file has only {found} bytes. Is it truncated?"
            )
        return spilled(mapped_bytes(file, int(offset), size))


def _located(location: str, model_path: Path, subject: str) -> Path:
    written = PureWindowsPath(location)  # it reads both kinds of separator
    relative = os.path.normpath(written.as_posix())
    if not location or "\0" in location:
        raise ModelImportError(f"{subject}, which is no file name")
    if written.anchor or Path(relative).parts[:1] == ("..",):
        raise ModelImportError(f"{subject}, which is outside the model's folder {model_path.parent}")
    # If the model's file is a link, its data may be beside either end of it.
    for folder in (model_path.parent.resolve(), model_path.resolve().parent):
        if not os.path.lexists(folder / relative):
            continue
        path = Path(os.path.realpath(folder / relative))
        if not any(path.is_relative_to(allowed) for allowed in (folder, *_hub_stores(folder))):
            raise ModelImportError(
                f"{subject}, a link to {path}, which is outside the model's folder {folder}"
            )
        if path.is_file():
            return path
    raise ModelImportError(f"{subject}, but there is no such file in {model_path.parent}")


def _hub_stores(folder: Path) -> list[Path]:
    """Where the links of a Hugging Face snapshot lead: to its repository's blobs, or those of its whole cache."""
    for snapshots in folder.parents:
        if snapshots.name == "snapshots" and "--" in snapshots.parent.name:
            return [snapshots.parent / "blobs", snapshots.parent.parent / "blobs"]
    return []
