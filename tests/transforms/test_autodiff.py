"""The interface of gradient graphs. The table of ops checks each op's own gradient."""

import pytest

import popxl
from popxl import TensorByRef, ops
from popxl.errors import CoreError
from popxl.transforms import ExpectedConnection, ExpectedConnectionType, GradGraphInfo, autodiff
from tests.building import floats, kinds, names, refused, spec, store, values

S = spec()


def gradient_call(info, arguments, seeds=(1,)):
    site = ops.call_with_info(info.forward_graph, *arguments)
    return ops.call(info.graph, *seeds, inputs_dict=info.inputs_dict(site))


def test_inputs_are_seeds_then_activations_sorted_by_id(ir):
    def fn(z, a):
        hidden = z + a
        popxl.editing.rename(hidden, "m")
        return hidden * z * a, -a

    graph = ir.create_graph(fn, S, S)
    (z, a), (product, negated) = graph.inputs, graph.outputs
    earlier, earlier_results = ops.call_with_info(graph, 2, 3), ops.call(graph, 2, 3)
    info = autodiff(graph, [negated, product], [a, z])
    saved = graph.outputs[2:]
    assert (info.forward_graph, info.graph.name) == (graph, f"{graph.name}_bwd")
    assert (graph.outputs[:2], info.outputs) == ((product, negated), (a, z))
    assert info.inputs == (negated, product, a, *saved, z) and saved[0].name == "m"
    assert names(info.graph.inputs) == [f"Gradient___{t.name}" for t in info.inputs[:2]] + names(
        info.inputs[2:]
    )
    assert names(info.graph.outputs) == ["Gradient___a", "Gradient___z"]
    assert [c.connection_type.name for c in info.expected_inputs] == ["FwdGrad"] * 2 + ["Fwd"] * 4
    assert {c.connection_type for c in info.expected_outputs} == {ExpectedConnectionType.FwdGrad}
    assert (len(earlier.outputs), len(earlier_results), len(ops.call(graph, 2, 3))) == (4, 2, 4)
    assert values(*ops.call(info.graph, 100, 1, inputs_dict=info.inputs_dict(earlier))) == [-84, 21]
    assert [part.split("=")[0] for part in repr(info).split() if "=" in part] == [
        "graph",
        "expected_inputs",
        "expected_outputs",
    ]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + x - 1,
        lambda x: x * 3,
        lambda x: x.T.reshape((6,)).flatten_(),
        lambda x: ops.concat_([x, x.T_.T_])[1:],
        lambda x: ops.sum(x),
        lambda x: ops.cast(x, popxl.float16),
        lambda x: ops.scaled_add(x, x, 2, 3),
    ],
)
def test_linear_ops_save_nothing(ir, fn):
    graph = ir.create_graph(fn, spec(2, 3))
    assert (len(autodiff(graph).graph.inputs), len(graph.outputs)) == (1, 1)


def test_work_that_is_not_required_is_left_out_but_an_unused_seed_is_kept(ir):
    graph = ir.create_graph(lambda a, b: (a * b, ops.exp(b)), S, S)
    info = autodiff(graph, grads_required=graph.inputs[:1])
    assert (info.inputs, kinds(info.graph)) == ((*graph.outputs, graph.inputs[1]), ["mul"])


@pytest.mark.parametrize(
    ("fn", "seeds", "expected"),
    [
        (lambda x: x, [5], 5),
        (lambda x: (x, x), [5, 1], 6),
        (lambda x: (square := x * x, square * 10), [1, 2], 126),
        (lambda x: x * x.detach() + x.detach_(), [1], 3),
        (lambda x: x + ops.repeat(popxl.gir().create_graph(lambda t: t * 2, x), 3, x)[0], [1], 9),
    ],
)
def test_contributions_add_up(ir, fn, seeds, expected):
    assert values(*gradient_call(autodiff(ir.create_graph(fn, S)), [3], seeds)) == [expected]


def test_integers_differentiate(ir):
    (gradient,) = gradient_call(autodiff(ir.create_graph(lambda a: a + a, spec(dtype=popxl.int32))), [3])
    assert (gradient.dtype, values(gradient)) == (popxl.int32, [2])


def test_intermediates_can_be_listed_and_a_provided_one_logs_a_warning(ir, caplog):
    graph = ir.create_graph(lambda x: (x + 1) * 3 * 5, S)
    first, second, _ = (op.outputs[0] for op in graph.ops)
    autodiff(graph, grads_required=[first])
    assert not caplog.records
    assert values(*gradient_call(autodiff(graph, [second], [first]), [0])) == [3]
    assert second.name in caplog.text


def test_a_second_autodiff_is_provided_the_outputs_that_the_first_added(ir):
    graph = ir.create_graph(lambda x: ops.sin(x + 1), S)
    first, second = autodiff(graph), autodiff(graph)
    assert first.graph != second.graph and len(graph.outputs) == 2
    assert values(*gradient_call(second, [-1], [1, 10])) == [11]


def by_reference(x: TensorByRef):
    return -x


@pytest.mark.parametrize(
    ("fn", "lists", "message"),
    [
        (lambda a, b: -a, {}, "no gradient reaches b"),
        (lambda a, b: a * b.detach(), {}, "no gradient reaches b"),
        (lambda a, b: a[ops.cast(b, popxl.int32)], {}, "no gradient reaches b"),
        (lambda a, b: ops.where(ops.cast(b, popxl.bool), a, a), {}, "no gradient reaches b"),
        (ops.add, {"grads_required": []}, "empty"),
        (ops.add, {"grads_provided": []}, "no gradient reaches"),
        (lambda a, b: [a + b, ops.relu_(ops.init((), popxl.float32))][0], {}, "relu_"),
        (lambda a, b: [ops.var_updates.adamax_updater(a, a, time_step=-b), a + b][1], {}, "adamax_updater"),
        (lambda a, b: [ops.call(popxl.gir().create_graph(by_reference, a), a), a + b][1], {}, "by reference"),
        (lambda a, b: ops.call(popxl.gir().create_graph(ops.add_, a, b), a, b), {}, "add_"),
    ],
)
def test_graphs_that_are_refused(ir, fn, lists, message):
    with refused(CoreError, message):
        autodiff(ir.create_graph(fn, spec(1), spec(1)), **lists)


def test_arguments_that_are_refused(ir):
    graph, other = ir.create_graph(ops.sin, S), ir.create_graph(ops.sin, S)
    for arguments, error in [
        ((ops.sin,), TypeError),
        ((graph, other.outputs), CoreError),
        ((graph, None, other.inputs), CoreError),
        ((graph, None, ["t"]), TypeError),
        ((graph, None, None, {graph: autodiff(other)}), CoreError),
    ]:
        with refused(error):
            autodiff(*arguments)


def test_a_failure_leaves_every_graph_as_it_was(ir):
    inner = ir.create_graph(lambda x: ops.sin(x + 1), S)
    outer = ir.create_graph(lambda x, unused: ops.call(inner, x), S, S)
    before = [str(graph) for graph in ir.graphs]
    with refused(CoreError):
        autodiff(outer)
    assert [str(graph) for graph in ir.graphs] == before


def test_a_by_reference_input_alone_is_fine_and_needs_no_current_graph():
    assert kinds(autodiff(popxl.Ir().create_graph(by_reference, S)).graph) == ["negate"]


def test_transfers_are_not_repeated(ir):
    source, sink = popxl.h2d_stream((), popxl.float32), popxl.d2h_stream((), popxl.float32)

    def fn(x):
        ops.host_store(sink, x)
        return x * ops.host_load(source) + ops.init((), popxl.float32)

    info = autodiff(ir.create_graph(fn, S))
    gradient = store(*gradient_call(info, [3]))
    with popxl.Session(ir) as session:
        assert session.run({source: 7}) == {sink: 3, gradient: 7}
    assert kinds(info.graph) == ["mul"]


def test_gradients_go_where_the_forward_ops_are_whatever_is_open(ir):
    def fn(x):
        with popxl.ipu(1):
            moved = ops.sin(x).copy_to_ipu(2)
        with popxl.ipu(2):
            on_io = ops.io_tile_copy(moved * 2 + moved)
            with popxl.io_tiles():
                return -on_io

    with popxl.in_sequence():
        graph = ir.create_graph(fn, S)
    with popxl.ipu(7), popxl.io_tiles(), popxl.in_sequence(), popxl.name_scope("open"):
        info = autodiff(graph)
    assert [(op.kind, *op.outputs[0]._placement()) for op in info.graph.ops[:5]] == [
        ("negate", 2, "io"),
        ("io_tile_copy", 2, "compute"),
        ("mul", 2, "compute"),
        ("add_n", 2, "compute"),
        ("ipu_copy", 1, "compute"),
    ]
    assert not any(op.constraints or "open" in op.name for op in info.graph.ops)
    assert (info.graph.outputs[0].ipu, values(*gradient_call(info, [0]))) == (1, [-3])


def test_the_maps_between_sites(ordered_ir):
    graph, (x, y) = ordered_ir.create_graph(lambda a, b, c: a * b - c, S, S, S), floats(2, 5)
    info, forward = autodiff(graph), ops.call_with_info(graph, x, y, x)
    assert list(info.inputs_dict(forward).items()) == list(zip(info.graph.inputs[1:], [x, y], strict=True))
    y += 1
    backward = ops.call_with_info(info.graph, 1, inputs_dict=info.inputs_dict(forward))
    da, db, dc = backward.outputs
    assert info.fwd_graph_ins_to_grad_parent_outs(backward) == dict(
        zip(graph.inputs, (da, db, dc), strict=True)
    )
    assert info.fwd_parent_ins_to_grad_parent_outs(forward, backward) == {x: dc, y: db}
    assert values(da, db, dc) == [6, 2, -1]
    for method, sites in [
        (info.inputs_dict, [backward]),
        (info.inputs_dict, [forward.outputs]),
        (info.fwd_graph_ins_to_grad_parent_outs, [forward]),
        (info.fwd_parent_ins_to_grad_parent_outs, [backward, backward]),
    ]:
        with refused(TypeError):
            method(*sites)


def test_each_callee_is_differentiated_once_and_an_unused_result_gets_a_zero_seed(ir):
    inner = ir.create_graph(lambda x, ignored: (x * x * x, ops.exp(x)), S, S)
    middle = ir.create_graph(lambda x: ops.call(inner, x, x)[0], S)
    outer = ir.create_graph(lambda x: ops.call(middle, x)[0] + ops.call(inner, x, 0)[0], S)
    infos = autodiff(outer, return_all_grad_graphs=True)
    assert (list(infos), len(ir.graphs), infos[inner].outputs) == (
        [inner, middle, outer],
        7,
        inner.inputs[:1],
    )
    assert set(infos[outer].graph.called_graphs) == {infos[inner].graph, infos[middle].graph}
    assert values(*gradient_call(infos[outer], [2])) == [24]


def test_a_supplied_gradient_graph_is_used_as_it_is(ir):
    inner = ir.create_graph(lambda x, w: ops.add_(x * w, w), S, S)
    inner.differentiable = False
    outer = ir.create_graph(lambda x: ops.call(inner, x, 7)[0] * 2, S)
    with refused(CoreError, "marked as not differentiable"):
        autodiff(outer)
    (x, w), (y,) = inner.inputs, inner.outputs
    by_hand = ir.create_graph(lambda w, dy: w + dy, S, S)
    connections = [ExpectedConnection.value_of(w), ExpectedConnection.gradient_of(y)]
    supplied = GradGraphInfo.create(by_hand, inner, connections, [ExpectedConnection.gradient_of(x)])
    infos = autodiff(outer, called_graphs_grad_info={inner: supplied}, return_all_grad_graphs=True)
    assert (infos[inner], inner.outputs, values(*gradient_call(infos[outer], [3]))) == (supplied, (y,), [9])
    for inputs, outputs, error in [
        (connections * 2, [], CoreError),
        (connections, connections[:1], CoreError),
        ([ExpectedConnection.value_of(outer.inputs[0])], [], CoreError),
        ([w], [], TypeError),
    ]:
        with refused(error):
            GradGraphInfo.create(by_hand, inner, inputs, outputs)


@pytest.mark.parametrize(("cond", "expected"), [(True, [12, 0]), (False, [5, 2])])
def test_branches_gain_no_outputs_and_their_effects_are_not_repeated(ir, capfd, cond, expected):
    cube = ir.create_graph(lambda x: ops.print_tensor(x * x, "square", print_gradient=False) * x, S)
    product = ir.create_graph(ops.mul, S, S)
    graph = ir.create_graph(
        lambda x, y: ops.conditional(popxl.constant(cond), cube, product, [x], [x, y]), S, S
    )
    assert values(*gradient_call(autodiff(graph), [2, 5])) == expected
    assert (len(cube.outputs), capfd.readouterr().err.count("square")) == (1, 2 * cond)  # once per back end


def test_a_chain_longer_than_the_stack_under_many_calls(ir):
    def chain(x):
        for _ in range(1100):
            x = -x
        return x

    graph = ir.create_graph(chain, S)
    for _ in range(20):
        graph = ir.create_graph(lambda x, callee: ops.call(callee, x), S, graph)
    assert values(*gradient_call(autodiff(graph), [2])) == [1]


def square_and_total(x, total: TensorByRef):
    with popxl.transforms.bookkeeping():
        total += 2 * x
    return x * x


def test_bookkeeping_happens_once_through_nested_calls(ir):
    inner = ir.create_graph(square_and_total, S, S)

    def outer(x, total: TensorByRef):
        with popxl.in_sequence():
            return ops.call(inner, *ops.call(inner, x, total), total)

    graph = ir.create_graph(outer, S, S)
    x, total = floats(2, 100)
    with popxl.in_sequence():
        (dx,) = gradient_call(autodiff(graph, grads_required=graph.inputs[:1]), [x, total])
        assert values(dx, total) == [32, 112]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("leak", [lambda y, total: y * total, lambda y, total: (y, total)])
def test_what_bookkeeping_writes_is_for_bookkeeping_alone(ir, leak, nested):
    inner = ir.create_graph(square_and_total, S, S)

    def fn(x, total: TensorByRef):
        return leak(ops.call(inner, x, total)[0] if nested else square_and_total(x, total), total)

    graph = ir.create_graph(fn, S, S)
    with refused(CoreError, "(overwrites|by reference) total"):
        autodiff(graph, grads_required=graph.inputs[:1])
