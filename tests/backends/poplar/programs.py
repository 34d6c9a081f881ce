"""A small program that many tests share, so that its library is built once."""

from types import SimpleNamespace

import numpy as np

import popxl
from popxl import ops


def accumulator(start=(1, 2, 3), factors=(1, 2, 3)):
    """Adds its input, times some factors, to a variable."""
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        source, sink = popxl.h2d_stream((3,), popxl.float32), popxl.d2h_stream((3,), popxl.float32)
        total = popxl.variable(np.array(start, np.float32), name="total")
        total += ops.host_load(source) * popxl.constant(np.array(factors, np.float32))
        ops.host_store(sink, total)
    variable = next(t for t in ir.main_graph.tensors if t.name == "total")
    return SimpleNamespace(ir=ir, source=source, sink=sink, total=variable)
