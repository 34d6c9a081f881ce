"""The rules, in a file for each family of operators. Importing this package registers them."""

from popxl.importers.onnx.operators import (
    activations,
    arithmetic,
    control_flow,
    creation,
    graphcore,
    indexing,
    losses,
    norms,
    products,
    quantisation,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    signal,
    windows,
)
