"""Reads and writes the ONNX models of builders and sessions."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper

from popart import external_weights
from popxl.errors import CoreError, ModelImportError
from popxl.extending import replacing_files, spilled
from popxl.importers.onnx import OnnxModel, load_model
from popxl.utils import Array

PathLike = str | os.PathLike[str]

# A model's metadata has this key, followed by an input's id, if all replicas share that input's data.
BROADCAST_KEY = "__broadcast_stream::"
OVERLAP_KEY = "__overlapped_stream::"  # likewise, if it is loaded on IO tiles while the others compute


class _MissingModelError(ModelImportError, FileNotFoundError):
    """A `popart_exception`, which a handler for missing files catches too."""


def load(source: Any) -> onnx.ModelProto:
    """A copy of a model that holds the data of all its tensors, so that no later change to a file reaches it."""
    return snapshot(source, apart=False).proto


def snapshot(source: Any, apart: bool = True) -> OnnxModel:
    """As `load`. Large and external initializers are kept `apart`, on disk."""
    try:
        model = load_model(source, "protobuf", apart=apart)  # as it is saved, whatever the extension
    except FileNotFoundError as error:
        raise _MissingModelError(str(error).splitlines()[0]) from None
    proto = copied(model.proto)
    for tensor in _other_tensors(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(model.read(tensor), tensor.name))
    values = {name: spilled(value) for name, value in model.apart.items()}
    external_weights.read_initializers(proto, model.path, values if apart else None)
    copy = OnnxModel(proto)
    copy.apart = values
    return copy


def copied(model: onnx.ModelProto) -> onnx.ModelProto:
    """A deep copy."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model)
    return proto


def _other_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """All but the main graph's dense initializers."""
    every = _tensors_in([proto.graph], [node for body in proto.functions for node in body.node])
    return itertools.islice(every, len(proto.graph.initializer), None)


def _tensors_in(
    graphs: Iterable[onnx.GraphProto], nodes: Iterable[onnx.NodeProto] = ()
) -> Iterator[onnx.TensorProto]:
    """The initializers and the attributes' tensors, at any depth."""
    for graph in graphs:
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
        yield from _tensors_in((), graph.node)
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            elif attribute.HasField("sparse_tensor"):
                yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
            elif attribute.HasField("g"):
                yield from _tensors_in([attribute.g])


def value_info(name: str, array: Array) -> onnx.ValueInfoProto:
    """Declares a tensor with an array's type."""
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def embed(tensors: Iterable[onnx.TensorProto]) -> None:
    """Have the model's own file hold these."""
    for tensor in tensors:
        if tensor.external_data and tensor.HasField("raw_data"):
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")


def serialised(proto: onnx.ModelProto, folder: Path | None = None) -> bytes:
    """The contents of a model's file, which may be meant for a folder. It lacks the external initializers' data."""
    if any(tensor.external_data for tensor in (*proto.graph.initializer, *_other_tensors(proto))):
        proto = copied(proto)
        embed(_other_tensors(proto))
        embed(itertools.filterfalse(external_weights.is_external, proto.graph.initializer))
        external_weights.strip_initializers(proto, folder)
    if proto.ByteSize() >= 2**31:
        raise CoreError(
            f"the model has {proto.ByteSize():,} bytes, but an ONNX file holds less than 2 GiB. Put its weights in "
            "another file, with saveInitializersExternally"
        )
    return bytes(proto.SerializeToString())


def save(proto: onnx.ModelProto, path: PathLike, with_external: bool = False) -> None:
    """Write a model, and perhaps its external initializers. If that fails, all files stay as they were."""
    files, target = external_weights.files_of(proto), Path(os.path.realpath(path))
    if target.is_dir():
        raise CoreError(f"{path} is a folder: name a file for the model")
    if target in files:
        raise CoreError(f"{path} holds the model's external weights: name another file for the model")
    content = serialised(proto, target.parent)
    with replacing_files(path) as drafts:
        for file, tensors in files.items() if with_external else ():
            external_weights.write_draft(drafts.new(file), file, tensors)
        drafts.new(path).write_bytes(content)
