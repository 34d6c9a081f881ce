"""Reads and writes the ONNX models of builders and sessions."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from popxl.errors import CoreError
from popxl.extending import replace_file
from popxl.importers.onnx import OnnxModel
from popxl.utils import Array

PathLike = str | os.PathLike[str]

# A model's metadata has this key, followed by an input's id, if all replicas share that input's data.
BROADCAST_KEY = "__broadcast_stream::"


def self_contained(model: OnnxModel) -> onnx.ModelProto:
    """A copy that holds the data of its tensors, and so can be saved in any folder."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    for tensor in _tensors_in([proto.graph], [node for body in proto.functions for node in body.node]):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(model.read(tensor), tensor.name))
    return proto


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


def serialised(proto: onnx.ModelProto) -> bytes:
    """The contents of a model's file."""
    if proto.ByteSize() >= 2**31:
        raise CoreError(f"the model has {proto.ByteSize():,} bytes, but an ONNX file holds less than 2 GiB")
    return bytes(proto.SerializeToString())


def save(proto: onnx.ModelProto, path: PathLike) -> None:
    """Write a model. If that fails, a file that was there stays as it was."""
    if Path(path).is_dir():
        raise CoreError(f"{path} is a folder: name a file for the model")
    replace_file(path, serialised(proto))
