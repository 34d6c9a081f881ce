"""`from_onnx`, apart from the package that does its work, so that `import popxl` never loads onnx."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from popxl.importers.model import ImportedModel
from popxl.ir import Ir


def from_onnx(
    model: Any,
    input_shapes: Mapping[str, Any] | None = None,
    *,
    ir: Ir | None = None,
    constants: Mapping[str, Any] | None = None,
    weights: Iterable[str] | None = None,
    outputs: Iterable[str] | None = None,
    downcast: bool | None = None,
    fuse: bool = True,
) -> ImportedModel:
    """Import an ONNX model as a graph whose inputs are the model's inputs and then its weights.

    A model that draws random numbers gains a last input `random_seed`, of two uint32 values. A call may
    leave it out, and then draws new numbers each time it runs.

    Args:
        model: A path, a binary file, bytes or an `onnx.ModelProto`.
        input_shapes: By input name, a shape or anything that has one; by the name of a dimension, its size.
            It is needed for whatever the model leaves open. A sequence takes a list of shapes.
        ir: Where the graph goes. The default is the current graph's Ir, or else a new one.
        constants: Values for inputs or initializers, which are then folded and are not inputs of the graph.
        weights: The initializers that become inputs. By default they are the arrays of floats and the matrices
            of quantised integers, unless they decide a shape. The other initializers are constants.
        outputs: The names of the tensors to return, by default the model's outputs. Only their nodes are read.
        downcast: By default 64-bit types are computed as the file says, and only integers that provably fit are
            held in 32 bits. False holds none so. True also makes inputs, weights and doubles 32-bit, and bfloat16
            float32, as an IPU needs.
        fuse: Whether a spelt-out layer norm or GELU becomes one op. See `fuse_patterns`.

    Raises:
        UnsupportedModelError: Some nodes cannot be imported. It lists them all.
        ModelImportError: The file or its external data cannot be read, or an input's shape is unresolved.
    """
    from popxl.importers.onnx.importing import Import

    return Import(model, input_shapes, constants, weights, outputs, downcast).finish(ir, fuse)
