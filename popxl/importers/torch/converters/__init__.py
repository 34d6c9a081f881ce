"""Converters from ATen ops to ours, a file per family."""

from popxl.importers.torch.converters import (
    elementwise,
    indexing,
    layers,
    norms,
    pooling,
    quantisation,
    random,
    recurrent,
    reductions,
    searching,
    shapes,
    special,
)
