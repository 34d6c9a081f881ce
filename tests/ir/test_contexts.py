import asyncio
import functools
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest

import popxl
from popxl import ops
from popxl.context import get_current_context, op_debug_context
from tests.building import refused, spec

MANAGERS = {
    "ipu": lambda: popxl.ipu(2),
    "io_tiles": popxl.io_tiles,
    "name_scope": lambda: popxl.name_scope("a"),
    "in_sequence": popxl.in_sequence,
    "merge_exchange": popxl.merge_exchange,
    "io_tile_exchange": popxl.io_tile_exchange,
    "graph": lambda: popxl.gir().create_empty_graph(),
}


def new_op():
    return ops.init((), popxl.float32).producer


@pytest.mark.parametrize(
    "getter", [popxl.gcg, popxl.gmg, popxl.gir, popxl.get_current_graph, popxl.get_main_graph, popxl.get_ir]
)
def test_there_is_no_graph_outside_a_block(getter):
    with refused(RuntimeError, "no current graph"):
        getter()


def test_graphs_nest_and_can_be_entered_again():
    ir = popxl.Ir()
    sub = ir.create_empty_graph()
    with sub as entered:
        assert (entered, popxl.gcg(), popxl.gmg(), popxl.gir()) == (sub, sub, ir.main_graph, ir)
        with ir.main_graph, sub, sub:
            assert popxl.gcg() is sub
        with refused(RuntimeError, "cannot enter"), popxl.Ir().main_graph:
            pass
        assert popxl.gcg() is sub


@pytest.mark.parametrize("manager", MANAGERS.values(), ids=MANAGERS)
def test_an_exception_restores_the_context(ir, manager):
    before = get_current_context()
    with pytest.raises(ZeroDivisionError), manager():
        new_op()
        raise ZeroDivisionError
    assert get_current_context() == before
    assert not ir.main_graph._hooks


def test_managers_need_no_graph_and_stay_in_force_inside_create_graph():
    scope = popxl.name_scope
    with popxl.ipu(3) as index, popxl.io_tiles(), popxl.in_sequence(), scope("a"), scope("b") as scopes:
        graph = popxl.Ir().create_graph(lambda x: (-x, -x), spec())
    first, second = graph.ops
    assert (index, scopes, graph.inputs[0].name) == (3, ["a", "b"], "a/b/x")
    assert (second.ipu, second.tile_set, second.name, second.constraints) == (3, "io", "a/b/negate", (first,))


def test_managers_are_decorators_that_can_run_again(ir):
    @popxl.ipu(1)
    @popxl.io_tiles()
    @popxl.name_scope("s")
    @popxl.in_sequence()
    def two():
        return new_op(), new_op()

    for first, second in (two(), two()):
        assert (first.ipu, first.tile_set, first.name) == (1, "io", "s/init")
        assert (first.constraints, second.constraints) == ((), (first,))
    assert new_op().placement == (0, "compute")


def test_the_innermost_ipu_wins_and_keeps_the_tile_set(ir):
    with popxl.io_tiles(), popxl.ipu(1):
        with popxl.ipu(2):
            assert new_op().placement == (2, "io")
        assert new_op().placement == (1, "io")


@pytest.mark.parametrize(
    ("manager", "argument", "error"),
    [
        (popxl.ipu, -1, ValueError),
        (popxl.ipu, 2**40, ValueError),
        (popxl.ipu, 1.0, TypeError),
        (popxl.in_sequence, None, TypeError),
        (popxl.in_sequence, "yes", TypeError),
    ],
)
def test_bad_arguments(manager, argument, error):
    with refused(error), manager(argument):
        pass


def test_a_false_block_is_one_step_and_the_chain_goes_on_across_pass(ir):
    with popxl.in_sequence():
        first = new_op()
        with popxl.in_sequence(False):
            left, right = new_op(), new_op()
        with popxl.in_sequence("pass"):
            free = new_op()
        joined, last = new_op(), new_op()
    with popxl.in_sequence():
        apart = new_op()
    assert [op.constraints for op in (first, free, apart)] == [(), (), ()]
    assert left.constraints == right.constraints == (first,)
    assert (set(joined.constraints), last.constraints) == ({first, left, right}, (joined,))


def test_each_graph_has_its_own_sequence(ordered_ir):
    first = new_op()
    with ordered_ir.create_empty_graph():
        assert new_op().constraints == ()
    assert new_op().constraints == (first,)


def test_threads_do_not_see_each_others_contexts(ir):
    def build():
        with pytest.raises(RuntimeError):
            popxl.gcg()
        popxl.Ir().main_graph.__enter__()
        return new_op()

    with popxl.ipu(1), popxl.name_scope("a"), ThreadPoolExecutor(1) as pool:
        op = pool.submit(build).result()
    assert (op.ipu, op.name, popxl.gir()) == (0, "init", ir)


def test_interleaved_tasks_keep_their_own_contexts():
    async def build(index):
        with popxl.Ir().main_graph as graph, popxl.ipu(index):
            await asyncio.sleep(0)
            return new_op().graph is graph, new_op().ipu

    async def both():
        return await asyncio.gather(build(1), build(2))

    assert asyncio.run(both()) == [(True, 1), (True, 2)]


@pytest.mark.parametrize(("decorator", "label"), [(op_debug_context, "new_op"), (op_debug_context("x"), "x")])
def test_op_debug_context_gives_a_label_and_the_callers_line(ir, decorator, label):
    op, line = decorator(new_op)(), inspect.currentframe().f_lineno
    assert (op.name, op.source) == (label, (__file__, line))
    assert new_op().name == "init"


def test_op_debug_context_takes_a_callable_with_no_name(ir):
    assert op_debug_context(functools.partial(new_op))().name == "partial"
