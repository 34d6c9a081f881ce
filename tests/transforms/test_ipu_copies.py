import contextlib

import numpy as np
import pytest

import popxl
from popxl import editing, ops
from popxl.transforms import autodiff, insert_ipu_copies, remove_ipu_copies
from tests.building import floats, kinds, refused, store, values


@pytest.fixture(autouse=True)
def graph():
    with popxl.Ir().main_graph as main, editing.unchecked_placement():
        yield main


@contextlib.contextmanager
def stage(index, ipu):
    with popxl.ipu(ipu), editing.tagging(editing.STAGE_TAG, index):
        yield


def routes(copies):
    return [(op.ipu, op.outputs[0].ipu, op.stage) for op in copies]


def checked(*tensors):
    with popxl.in_sequence():
        streams = []
        for t in tensors:
            with editing.beside(t):
                streams.append(store(t))
    assert [f for f in popxl.lint(popxl.gir()) if f.check in ("placement", "hazard")] == []
    with popxl.Session(popxl.gir(), weights_to_host_on_exit=False) as session:
        outputs = session.run()
    return [outputs[stream].tolist() for stream in streams]


def test_a_value_is_copied_once_to_each_ipu_and_a_weight_lives_where_it_is_first_used(graph):
    (w,) = floats([1, 2])
    c = popxl.constant([10, 20], popxl.float32)
    with popxl.ipu(2):
        x = w + c
    with popxl.ipu(0):
        y = x * w + x + c
    with popxl.ipu(1):
        z = x - y
    assert routes(insert_ipu_copies(graph)) == [(2, 0, None), (2, 0, None), (2, 1, None), (0, 1, None)]
    assert insert_ipu_copies(graph) == []
    assert w.ipu == 2
    assert checked(z) == [[-21, -64]]


def test_input_ipus_places_inputs_and_constants(graph):
    (w,) = floats([1, 2])
    c = popxl.constant([10, 20], popxl.float32)
    x = w + c
    assert routes(insert_ipu_copies(graph, input_ipus={w: 1, c: 2})) == [(1, 0, None), (2, 0, None)]
    assert checked(x) == [[11, 22]]


def test_writes_and_their_views_go_to_the_storage_and_later_readers_get_a_new_copy(graph):
    with popxl.in_sequence():
        x = floats([1, 2])[0] * 1
        with popxl.ipu(1):
            view = x.reshape_((2, 1))
            before = x + 0
            ops.scaled_add_(x, before, 1, 2)
            after, viewed = x + 0, view + 0
    assert len(insert_ipu_copies(graph)) == 4
    assert view.ipu == 0
    assert checked(before, after, viewed) == [[1, 2], [3, 6], [[3], [6]]]


def test_a_variable_lives_where_it_is_overwritten_and_a_plain_view_stays_put(graph):
    (w,) = floats([1, 2])
    with popxl.in_sequence():
        x = w * 2
        with popxl.ipu(1):
            view = x.reshape_((1, 2))
            updated = ops.scaled_add_(w, x)
    assert routes(insert_ipu_copies(graph)) == [(1, 0, None), (0, 1, None)]
    assert view.ipu == 1
    assert checked(updated) == [[3, 6]]


def test_a_shared_copy_passes_gradients_though_its_first_reader_does_not(graph):
    def forward(x):
        y = x * 3
        with popxl.ipu(1):
            with popxl.no_backprop():
                fixed = y + 0
            return y * fixed

    (x,) = floats(2)
    callee = graph.ir.create_graph(forward, x)
    assert len(insert_ipu_copies(callee)) == 1
    info = autodiff(callee)
    site = ops.call_with_info(callee, x)
    assert values(ops.call(info.graph, 1.0, inputs_dict=info.inputs_dict(site))[0]) == [18]


def test_calls_loops_and_branches_take_their_arguments_where_they_use_them(graph):
    def body(x, ignored):
        with popxl.ipu(1):
            x = x + 1
        with popxl.ipu(2):
            return x * 2

    x = floats(1)[0] * 1
    looped, called = (graph.ir.create_graph(body, x, x) for _ in range(2))
    (y,) = ops.call(called, x, x)
    (z,) = ops.repeat(looped, 2, y, x)
    branches = graph.ir.create_graph(body, x, x), graph.ir.create_graph(lambda x: -x, x)
    (chosen,) = ops.conditional(ops.less(z, x), *branches, then_inputs=[z, x], else_inputs=[z])
    insert_ipu_copies(graph)
    assert routes(op for op in looped.ops if op.is_a(ops.ipu_copy)) == [(1, 2, None), (2, 1, None)]
    assert [branch.outputs[0].ipu for branch in branches] == [2, 2]
    assert checked(y, chosen) == [4, -22]


def test_only_the_given_ops_are_changed(graph):
    x = floats(1)[0] * 1
    with popxl.ipu(1):
        y, z = x + 1, x + 2
    insert_ipu_copies([z.producer])
    assert y.producer.inputs[0] is x and z.producer.inputs[0].ipu == 1


def test_in_a_pipeline_values_hop_and_weights_are_copied_ahead(graph):
    tied, statistic = floats(2, 0)
    with popxl.in_sequence():
        with stage(0, 0):
            x = tied * 3
            ops.scaled_add_(statistic, x)
        with stage(2, 2):
            y = x * tied + statistic
        with stage(4, 0):
            z = y + x
    copies = insert_ipu_copies(graph, [0, 1, 2, 1, 0])
    hops = [(0, 1, 0), (1, 2, 1)]
    assert routes(copies) == [*hops, (0, 2, None), *hops, (2, 1, 2), (1, 0, 3)]
    assert graph.ops[0] is copies[2]
    assert checked(z) == [24]


@pytest.mark.parametrize(
    ("ipus", "message"),
    [([1, 0], "comes from stage 1"), ([0, 1], "its stage 1 is on IPU 1"), ([0], "there are 1")],
)
def test_stages_that_cannot_be_a_pipeline_are_refused(graph, ipus, message):
    with stage(1, 0):
        x = floats(1)[0] * 2
    with stage(0, 1):
        ops.negate(x)
    with refused(popxl.errors.CoreError, message):
        insert_ipu_copies(graph, ipus)


def test_removing_copies_undoes_inserting_them(graph):
    def forward(x):
        for ipu in range(3):
            with popxl.ipu(ipu):
                x = ops.tanh(x) + x
        return ops.ipu_copy(x, 0)

    (x,) = floats(1)
    callee = graph.ir.create_graph(forward, x)
    before = callee.ops[:-1]
    insert_ipu_copies(callee)
    remove_ipu_copies(callee)
    assert callee.ops == before and callee.outputs == before[-1].outputs
    with pytest.raises(TypeError, match="needs a Graph"):
        remove_ipu_copies(graph.ir)


def test_a_copy_of_what_is_overwritten_leaves_a_snapshot(graph):
    with popxl.in_sequence():
        x = floats([1, 2])[0] * 1
        old = ops.ipu_copy(x.reshape_((1, 2)), 1)
        ops.scaled_add_(x, x * 1)
        with popxl.ipu(1):
            result = old + 0
    remove_ipu_copies(graph)
    assert "ipu_copy" not in kinds(graph)
    insert_ipu_copies(graph)
    np.testing.assert_array_equal(checked(result), [[[1, 2]]])
