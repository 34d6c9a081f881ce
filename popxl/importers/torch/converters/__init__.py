"""Converters from ATen ops to ours, a file per family."""

from popxl.importers.torch.converters import (
    elementwise,
    indexing,
    layers,
    norms,
    pooling,
    random,
    recurrent,
    reductions,
    shapes,
)
