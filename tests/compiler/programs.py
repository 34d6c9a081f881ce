"""Small programs, and what the compiler makes of them."""

import contextlib

import popxl
from popxl import ops
from popxl.backends import CpuBackend
from popxl.compiler.program import functions_under
from tests import building

DATA = building.numbered(3, 4) - 4


def load(shape=DATA.shape):
    return ops.host_load(popxl.h2d_stream(shape, popxl.float32))


def store(t):
    """It returns nothing, so that it can be the body of a graph."""
    building.store(t)


def call(fn, *arguments):
    return ops.call(popxl.gir().create_graph(fn, *arguments), *arguments)


def repeat(fn, count, *arguments):
    return ops.repeat(popxl.gir().create_graph(fn, *arguments), count, *arguments)


def built(body, in_sequence=True):
    """The Ir of `body(x)`, where `x` is a variable that holds DATA."""
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence() if in_sequence else contextlib.nullcontext():
        body(popxl.variable(DATA, name="x"))
    return ir


def run(ir, **options):
    """The stored arrays in order, then the value of `x`. Every load gives DATA."""
    x = ir.main_graph.get_tensor("x")
    with popxl.Session(ir, options=popxl.CompilationOptions(**options)) as session:
        stored = session.run(dict.fromkeys(session.expected_inputs(), DATA))
    return [*stored.values(), session.get_tensor_data(x)]


def kinds(ir):
    """For each function of the legal Program, `main` last, the kinds of its instructions."""
    program = popxl.compiler.compile(ir, popxl.CompilationOptions(backend=CpuBackend()))
    return [[instruction.kind.name for instruction in function.body] for function in program.functions]


def optimised(ir):
    """The functions that the engine runs, `main` last."""
    options = popxl.CompilationOptions(backend=CpuBackend())
    return functions_under(options.backend.optimise(popxl.compiler.compile(ir, options), options))
