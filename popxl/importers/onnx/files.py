"""Reads a model, and answers what can be known of it before any node is converted."""

from __future__ import annotations

import contextlib
import io
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from popxl.errors import ModelImportError
from popxl.extending import mapped_bytes
from popxl.importers.onnx import element_types
from popxl.importers.onnx.analysis import Functions, needed_at_import, opset_versions, plain_domain
from popxl.importers.onnx.external_data import LFS_POINTER, read_external
from popxl.importers.onnx.inline_data import LEAST_APART, split_off
from popxl.utils import Array

Stored = onnx.TensorProto | onnx.SparseTensorProto


class OnnxModel:
    """A model and the path that it came from. Make one with `load_model`.

    Attributes:
        proto: The `onnx.ModelProto`. External data is not loaded into it.
        path: The model's file, if it had one.
        opsets: The opset version of each domain. ONNX's own is `""`.
        initializers: The stored tensors by name, for `read`.
        apart: The values of those initializers whose data `proto` lacks, by name.
    """

    def __init__(self, proto: onnx.ModelProto, path: Path | None = None) -> None:
        self.proto, self.path = proto, path
        self.opsets = opset_versions(proto.opset_import)
        self.initializers = stored_tensors(proto.graph)
        self.apart: dict[str, Array] = {}
        self.functions: Functions = {(plain_domain(f.domain), f.name, f.overload): f for f in proto.functions}

    @property
    def inputs(self) -> dict[str, onnx.TypeProto]:
        """The declared types of the inputs that have no initializer."""
        return {i.name: i.type for i in self.proto.graph.input if i.name not in self.initializers}

    def needed_at_import(self, constants: Iterable[str] = ()) -> set[str]:
        """The tensors whose values decide a shape or a trip count.

        An initializer does not count if it does so only together with an input, as the weights behind a mask do,
        unless that input is among the `constants`.
        """
        nodes, streamed = self.proto.graph.node, self.inputs.keys() - set(constants)
        if not (needed := needed_at_import(nodes, self.functions)).isdisjoint(streamed):
            needed -= self.initializers.keys() - needed_at_import(nodes, self.functions, (), streamed)
        return needed

    def weight_names(self, constants: Iterable[str] = ()) -> list[str]:
        """The initializers that hold learned values: arrays of floats, and matrices of quantised integers.

        Scalars, indices and whatever is `needed_at_import` are left out.
        """
        needed = self.needed_at_import(constants)
        return [name for name, t in self.initializers.items() if name not in needed and _is_learned(t)]

    def read(self, tensor: Stored) -> Array:
        """A stored tensor's value in its exact dtype, from the model or from the file that it names."""
        name = getattr(tensor, "name", "")
        is_apart = name in self.apart and tensor == self.initializers[name]
        return self.apart[name] if is_apart else read_tensor(tensor, self.path)


def stored_tensors(graph: onnx.GraphProto) -> dict[str, Stored]:
    """A graph's dense and sparse initializers by name."""
    return {**{t.name: t for t in graph.initializer}, **{t.values.name: t for t in graph.sparse_initializer}}


def stored_type(tensor: Stored) -> int:
    """The ONNX element type."""
    return (tensor if isinstance(tensor, TensorProto) else tensor.values).data_type


def _is_learned(tensor: Stored) -> bool:
    if stored_type(tensor) == TensorProto.STRING:
        return False
    held = element_types.holder(element_types.numpy_type(stored_type(tensor)))
    is_quantised, rank = held.kind in "iu" and held.itemsize == 1, len(tensor.dims)
    return (held.kind == "f" and rank >= 1) or (is_quantised and rank >= 2)


def read_tensor(tensor: Stored, model_path: Path | None) -> Array:
    """A stored tensor's value in its exact dtype."""
    exact = element_types.numpy_type(stored_type(tensor))
    if isinstance(tensor, onnx.SparseTensorProto):
        return _densified(tensor, exact, model_path)
    if min(tensor.dims, default=0) < 0:
        raise ModelImportError(f"the tensor {tensor.name!r} has the shape {list(tensor.dims)}")
    if tensor.data_location == TensorProto.EXTERNAL and not tensor.HasField("raw_data"):
        is_emulated = element_types.is_emulated(exact)
        bits = element_types.limits_of(exact).bits if is_emulated else 8 * exact.itemsize
        data = read_external(tensor, model_path, -(-math.prod(tensor.dims) * bits // 8))
        if not element_types.is_emulated(exact, keep_bfloat16=True):
            return data.view(exact.newbyteorder("<")).reshape(tensor.dims)
        tensor = TensorProto(
            name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes()
        )
    elif tensor.data_location == TensorProto.EXTERNAL:  # loaded already, but still marked
        tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=tensor.raw_data)
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise ModelImportError(
            f"the data of {tensor.name!r} does not fill its shape {list(tensor.dims)}: {error}"
        ) from None


def _densified(tensor: onnx.SparseTensorProto, exact: np.dtype[Any], model_path: Path | None) -> Array:
    values, indices = read_tensor(tensor.values, model_path), read_tensor(tensor.indices, model_path)
    try:
        dense = np.zeros(tuple(tensor.dims), exact)
        positions = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        dense.flat[positions] = values
    except (ValueError, IndexError, TypeError) as error:
        raise ModelImportError(f"the sparse tensor {tensor.values.name!r} is not valid: {error}") from None
    return dense


def load_model(source: Any, format: str | None = None, *, apart: bool = False) -> OnnxModel:
    """Read a model from a path, a binary file, bytes or an `onnx.ModelProto`, which is never changed.

    As for `onnx.load`, a file's extension chooses between the binary format and the textual ones, unless `format` does.
    With `apart`, the large initializers of a file or of bytes are not copied into `proto`. `read` gives views of the
    source for those, so the file must not change meanwhile.
    """
    if isinstance(source, OnnxModel):
        return source
    path = None
    if isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(source)).absolute()
        if path.is_dir():
            models = sorted(path.glob("*.onnx"))
            example = f", such as {models[0].name}" if models else ""
            raise ModelImportError(f"{path} is a folder: name the model's file{example}")
        if not path.exists():
            raise FileNotFoundError(f"there is no model file {path}")
    elif isinstance(source, io.TextIOBase):
        raise TypeError('a model\'s file must be opened in binary mode, with "rb"')
    elif hasattr(source, "read"):
        name = getattr(source, "name", None)
        path = Path(name).absolute() if isinstance(name, str) else None
    subject = str(path or "the data")
    values: dict[str, Array] = {}
    if apart and (content := _binary_content(source, path, format)) is not None:
        with contextlib.suppress(ValueError):  # parsing the whole then explains the fault
            source, values = _parsed_apart(content)
    if isinstance(source, bytes | bytearray | memoryview):
        source = io.BytesIO(source)
    if not isinstance(source, onnx.ModelProto) and (path is not None or hasattr(source, "read")):
        source = _parsed(
            source.read() if hasattr(source, "read") else Path(str(path)).read_bytes(), path, format
        )
    if not isinstance(source, onnx.ModelProto):
        raise TypeError(f"a model must be a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    # The opsets come after the graph in a file, so a cut between the two still parses.
    for part, is_present in (("graph", source.HasField("graph")), ("opset", source.opset_import)):
        if not is_present:
            raise ModelImportError(f"{subject} is not an ONNX model, or is truncated: it has no {part}")
    model = OnnxModel(source, path)
    model.apart = values
    return model


def _binary_content(source: Any, path: Path | None, format: str | None) -> Array | None:
    """A view of a large model in the binary format."""
    if isinstance(source, bytes):
        return np.frombuffer(source, np.uint8) if len(source) >= LEAST_APART else None
    if path is None or hasattr(source, "read") or not path.is_file() or path.stat().st_size < LEAST_APART:
        return None
    if format == "protobuf" or (format is None and path.suffix == ".onnx"):
        with path.open("rb") as file:
            return mapped_bytes(file, 0, os.fstat(file.fileno()).st_size)
    return None


def _parsed_apart(content: Array) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Data that is not simply the tensor's elements goes back into the model."""
    rest, found = split_off(content)
    try:
        proto = _parsed(rest, None, "protobuf")
    except ModelImportError:
        raise ValueError from None
    values: dict[str, Array] = {}
    for tensor, data in zip(proto.graph.initializer, found, strict=True):
        values.pop(tensor.name, None)
        if data is None:
            continue
        with contextlib.suppress(ModelImportError, ValueError):
            exact = element_types.numpy_type(tensor.data_type)
            is_plain = not (element_types.is_emulated(exact, keep_bfloat16=True) or tensor.external_data)
            if is_plain and min(tensor.dims, default=0) > 0:
                values[tensor.name] = data.view(exact.newbyteorder("<")).reshape(tensor.dims)
        if tensor.name not in values:
            tensor.raw_data = data.tobytes()
    return proto, values


_MISTAKES = {
    LFS_POINTER: "It is a Git LFS pointer: run `git lfs pull`",
    b"PK\x03\x04": "It is a zip archive, as PyTorch's checkpoints are",
}


def _parsed(data: bytes, path: Path | None, format: str | None) -> onnx.ModelProto:
    file = io.BytesIO(data)
    file.name = str(path or "")  # from which onnx chooses the format
    try:
        return onnx.load(file, format, load_external_data=False)
    except MemoryError:
        raise
    except Exception as error:  # each format has errors of its own
        remarks = (remark for start, remark in _MISTAKES.items() if data.startswith(start))
        remark = next(remarks, f"Its {len(data)} bytes do not parse: {str(error)[:200]}")
        raise ModelImportError(
            f"{path or 'the data'} is not an ONNX model, or is truncated. {remark}"
        ) from None
