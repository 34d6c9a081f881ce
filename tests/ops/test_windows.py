"""Reading or updating a part of a large tensor costs only that part."""

import itertools

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.backends.cpu.kernels import KERNELS
from tests.building import store
from tests.compiler.programs import optimised
from tests.ops.checks import assert_results
from tests.ops.programs import evaluate

CACHE = (2, 3, 1000, 16)


def load(shape, dtype):
    return ops.host_load(popxl.h2d_stream(shape, dtype))


def window(axes, sizes):
    return tuple(dict(zip(axes, sizes, strict=True)).get(axis, size) for axis, size in enumerate(CACHE))


def update(axes, sizes):
    def program(cache):
        new = load(window(axes, sizes), cache.dtype)
        ops.dynamic_update_(cache, load((len(axes),), popxl.int32), new, axes, sizes, True)

    return program


def read(axes, sizes):
    def program(cache):
        part = ops.dynamic_slice(cache, load((len(axes),), popxl.int32), axes, sizes, True)
        store(part)

    return program


def accumulate(cache):
    gains = load(window([2], [4]), cache.dtype)
    ops.var_updates.sparse_accumulate_(cache, gains, load((4,), popxl.int32), 2, 0.5)


PROGRAMS = {
    "update_one": update([2], [1]),
    "update_some": update([2], [4]),
    "update_two_axes": update([0, 2], [1, 4]),
    "read_one": read([2], [1]),
    "read_two_axes": read([0, 2], [1, 4]),
    "accumulate": accumulate,
}


def loop(program, cache, carried, by_ref=False):
    """Repeat the program on a cache that is loop-carried, passed by reference, or both."""
    graph = cache.ir.create_empty_graph()
    with graph:
        inner = popxl.graph_input(cache.shape, cache.dtype, by_ref=by_ref or not carried)
        program(inner)
        if carried:
            popxl.graph_output(inner)
    return ops.repeat(graph, 2, cache)


def instructions_under(function):
    for instruction in function.body:
        if not instruction.callees:
            yield instruction
        for callee in instruction.callees:
            yield from instructions_under(callee)


def assert_moves_only_runs(function):
    """Only lookups see the whole cache, and they use one index for each contiguous row."""
    limit = np.prod(CACHE) // 10
    large = [i for i in instructions_under(function) if any(view.size > limit for view in i.operands)]
    assert large
    for instruction in large:
        assert instruction.kind.name in ("take_along_axis", "put_along_axis_")
        call = KERNELS[instruction.kind].call(instruction)
        assert [view.strides[-1] for view in (*call.reads, *call.writes)] == [1, 0, 1]
        assert call.reads[1].size <= limit


every_program = pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)


@every_program
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_only_the_window_is_moved(program, dtype):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        cache = popxl.variable(np.zeros(CACHE, dtype))
        program(cache)
        loop(program, cache, carried=False)
    assert_moves_only_runs(optimised(ir)[-1])


@every_program
@pytest.mark.parametrize("by_ref", [False, True])
def test_an_iteration_does_not_copy_a_carried_cache(program, by_ref):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        (cache,) = loop(program, ops.init(CACHE, popxl.float32), carried=True, by_ref=by_ref)
        ops.host_store(popxl.d2h_stream(CACHE, cache.dtype), cache)
    (body,) = [callee for instruction in optimised(ir)[-1].body for callee in instruction.callees]
    assert_moves_only_runs(body)


@every_program
def test_a_window_of_a_transposed_view_moves_no_more(program):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        program(popxl.variable(np.zeros((2, 1000, 3, 16), np.float32)).transpose_((0, 2, 1, 3)))
    assert_moves_only_runs(optimised(ir)[-1])


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("shape", [(3, 4, 5), (3, 1, 5)])
def test_a_window_of_a_transposed_view_has_its_elements(order, shape):
    def program(t, starts, new):
        view = t.transpose_(order)
        part = ops.dynamic_slice(view, starts, [2, 0], [size, 1], False)
        ops.dynamic_update_(view, starts, new, [2, 0], [size, 1], False)
        return part, t

    data = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    expected, size = data.copy(), min(shape[order[2]], 2)
    row, column = shape[order[0]] - 1, shape[order[2]] - size
    place = expected.transpose(order)[row, :, column:]
    part = place[None].copy()
    place[...] = -1 - place
    assert_results(evaluate(program, data, np.int32([column, row]), place.copy()), [part, expected], 0)


@pytest.mark.parametrize("nested", [False, True])
def test_a_variable_that_is_carried_by_reference_is_never_copied(nested):
    def step(cache: popxl.TensorByRef):
        update([2], [1])(cache)
        return cache

    def outer(cache: popxl.TensorByRef):
        return ops.call(ir.create_graph(step, cache), cache)

    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        cache = popxl.variable(np.zeros(CACHE, np.float32))
        ops.repeat(ir.create_graph(outer if nested else step, cache), 3, cache)
    assert_moves_only_runs(optimised(ir)[-1])


def test_an_update_may_read_its_own_target():
    def program(t, u, start):
        ops.dynamic_update_(t, start, ops.slice_(t, 0, 3), [0], [3], False)
        ops.var_updates.sparse_accumulate_(u, ops.slice_(u, 0, 2), popxl.constant([1, 2]))
        return t, u

    x = np.float32([1, 2, 4, 8])
    assert_results(
        evaluate(program, x, x, np.int32(1)), [np.float32([1, 1, 2, 4]), np.float32([1, 3, 6, 8])], 0
    )
