"""Imports ONNX models. It needs the `onnx` extra, and `import popxl` does not load it."""

try:
    import onnx as _onnx
except ModuleNotFoundError as _error:
    if _error.name != "onnx":
        raise
    raise ModuleNotFoundError(
        "importing ONNX models needs the onnx package: `pip install onnx`", name="onnx"
    ) from None

from popxl.extending import register_library
from popxl.importers.onnx import element_types, narrowing, operators  # the last registers the rules
from popxl.importers.onnx.analysis import assigned_names, node_name, ordered_nodes, plain_domain
from popxl.importers.onnx.converter import Converter, infer_types
from popxl.importers.onnx.files import OnnxModel, load_model, stored_type
from popxl.importers.onnx.fusion import erase_unused, fuse_patterns
from popxl.importers.onnx.importing import unsupported_nodes
from popxl.importers.onnx.partials import checked_partials
from popxl.importers.onnx.placement import IPU_ATTRIBUTE, STAGE_ATTRIBUTE, node_placement
from popxl.importers.onnx.problems import UnsupportedModelError, UnsupportedNode
from popxl.importers.onnx.registry import supported_operators
from popxl.importers.onnx_entry import from_onnx

__all__ = [
    "IPU_ATTRIBUTE",
    "STAGE_ATTRIBUTE",
    "Converter",
    "OnnxModel",
    "UnsupportedModelError",
    "UnsupportedNode",
    "assigned_names",
    "checked_partials",
    "element_types",
    "erase_unused",
    "from_onnx",
    "fuse_patterns",
    "infer_types",
    "load_model",
    "narrowing",
    "node_name",
    "node_placement",
    "ordered_nodes",
    "plain_domain",
    "stored_type",
    "supported_operators",
    "unsupported_nodes",
]

register_library(__name__)
