import pytest

import popxl
from popxl import TensorByRef, editing, ops
from popxl.errors import CoreError
from tests.building import floats, kinds, refused, spec, store, values

S = spec()


def test_ops_can_name_a_line_elsewhere(ir):
    x = popxl.variable(1.0)
    with editing.at_line("model.py", 7):
        inside = -x
    assert str(inside.producer.source) == "model.py:7"
    assert (-x).producer.source.file == __file__


def test_what_an_op_tells(ir):
    (x,) = floats([1, 2])
    with popxl.ipu(1), popxl.name_scope("s"):
        y = ops.softmax(x, -1)
        written = ops.add_(y, y)
    op, write = ir.main_graph.ops
    assert (op.kind, op.name, op.ipu, op.tile_set, dict(op.attributes)) == (
        "softmax",
        "s/softmax",
        1,
        "compute",
        {"axis": 0},
    )
    assert (op.operands, op.outputs, x.consumers, y.consumers) == ({"t": x}, (y,), (op,), (write,))
    assert (written.producer, x.producer, op.modified_inputs, write.modified_inputs) == (
        write,
        None,
        (),
        (y,),
    )
    with pytest.raises(TypeError):
        op.attributes["axis"] = 1


def test_position_decides_what_an_op_reads(ordered_ir):
    (x,) = floats(1)
    write = ops.add_(x, x).producer
    with editing.inserting(before=write):
        before = x * 10 + 1
    with editing.inserting(after=write):
        after = x * 10
    editing.add_constraint(before.producer, write)
    editing.add_constraint(write, after.producer)
    assert (kinds(popxl.gcg()), values(before, after)) == (["mul", "add", "add_", "mul"], [11, 20])


def test_many_insertions_at_one_place_keep_their_order(ir):
    first, last = (ops.init((), popxl.float32).producer for _ in range(2))
    added = []
    for _ in range(200):
        with editing.inserting(after=first):
            added.insert(0, ops.init((), popxl.float32).producer)
    assert (
        editing.in_order([last, *reversed(added), first, last])
        == list(popxl.gcg().ops)
        == [first, *added, last]
    )


def test_an_op_cannot_be_inserted_ahead_of_its_operand(ir):
    y = ops.relu(*floats(1))
    with editing.inserting(before=y.producer):
        ops.exp(y)
    with refused(CoreError, "inserted ahead"):
        popxl.Session(ir)


def test_a_constraint_moves_an_op_back_with_all_that_must_follow_it(ir):
    x, other = floats(1, 2)
    ir.options.enableInplaceAmbiguityChecking = False
    read = -x
    ops.add_(x, x)
    ops.sin(other)
    derived, anchor = ops.abs(read), ops.cos(other).producer
    editing.add_constraint(anchor, read.producer)
    assert (kinds(popxl.gcg()), read.producer.constraints) == (
        ["sin", "cos", "negate", "add_", "abs"],
        (anchor,),
    )
    assert values(read, x) == [-1, 2]
    for first, second in [(derived, read), (read, read)]:
        with refused(CoreError, "cycle"):
            editing.add_constraint(first.producer, second.producer)


def test_transfers_on_one_stream_keep_their_order_when_one_is_moved(ir):
    source = popxl.h2d_stream((), popxl.float32)
    first, second = ops.host_load(source).producer, ops.host_load(source).producer
    anchor = ops.init((), popxl.float32).producer
    editing.add_constraint(anchor, first)
    assert popxl.gcg().ops == (anchor, first, second)


def test_on_behalf_of_overrides_the_open_contexts(ir):
    with popxl.ipu(1), popxl.name_scope("theirs"):
        y = ops.relu(*floats(1))
    with popxl.ipu(2), popxl.name_scope("mine"), editing.on_behalf_of(y.producer):
        op = ops.exp(y).producer
    assert (op.ipu, op.name, op.source) == (1, "theirs/exp", y.source)


def test_clones_keep_places_tags_and_the_constraints_among_them(ir):
    with popxl.in_sequence(), popxl.ipu(2), popxl.name_scope("s"):
        graph = ir.create_graph(lambda x: (x * 3, ops.sin(x), x + 1), S)
    first, _, last = graph.ops
    first.tags["stage"] = 1
    mapping = {graph.inputs[0]: floats(2)[0]}
    a, b = editing.clone_ops([last, first], mapping)
    a.tags["stage"] += 1
    assert (a.name, a.ipu, a.source, a.tags, first.tags) == (
        "s/mul",
        2,
        first.source,
        {"stage": 2},
        {"stage": 1},
    )
    assert (b.constraints, values(mapping[graph.outputs[0]], mapping[graph.outputs[2]])) == ((a,), [6, 3])


def test_a_cloned_exchange_is_an_exchange_of_its_own(ir):
    (x,) = floats(1)
    with popxl.merge_exchange():
        store(x), store(x)
    editing.clone_ops(popxl.gcg().ops, {})
    a, b, c, d = (op.tags["exchange"] for op in popxl.gcg().ops)
    assert a == b != c == d


def test_ops_can_be_outlined_into_a_graph(ir):
    (x,) = floats(2)
    inside = (x + 1) * 4
    body, outside = ir.main_graph.ops, -inside
    with ir.create_empty_graph() as graph:
        mapping = {x: popxl.graph_input(**x.spec)}
        with refused(ValueError, "still an operand"):
            editing.move_ops(body, mapping)
        editing.clone_ops(body, mapping)
        popxl.graph_output(mapping[inside])
    editing.replace_uses(inside, *ops.call(graph, x))
    with ir.create_empty_graph() as attic:
        editing.move_ops(body, {x: popxl.graph_input(**x.spec)})
    assert (kinds(ir.main_graph), kinds(attic), values(outside)) == (
        ["call", "negate"],
        ["add", "mul"],
        [-12],
    )


def test_erasing_keeps_the_order_that_ran_through_the_op(ordered_ir):
    (x,) = floats(1)
    callee = ordered_ir.create_graph(ops.relu, x)
    write, (result,) = ops.add_(x, x).producer, ops.call(callee, x)
    editing.erase_ops(result.producer)
    read = -x
    assert (read.producer.constraints, callee.call_sites, result in popxl.gcg()) == ((write,), (), False)
    assert values(read) == [-2]
    for use in (lambda: -result, lambda: editing.erase_ops(result.producer)):
        with refused(ValueError, "erased"):
            use()


def test_replace_uses_spares_what_the_new_tensor_is_made_from(ir):
    graph = ir.create_graph(lambda x: (x * 2, x * 3, x), S)
    (x,) = graph.inputs
    with graph:
        editing.replace_uses(x, (x + 1) * x)
    before = ops.call(graph, 2)
    assert values(*before) == [12, 18, 6]
    editing.replace_uses(graph.outputs[2], x, graph.outputs[0].producer)
    assert values(*before) == [4, 18, 6]


def test_replace_op_hands_on_the_name_and_the_order(ordered_ir):
    (x,) = floats(3)
    old = ops.relu(x)
    editing.rename(old, "hidden")
    result = old + ops.add_(x, x)
    with editing.inserting(before=old.producer):
        new = -x
    editing.replace_op(old.producer, new)
    assert (new.name, popxl.gcg().get_tensor("hidden"), values(result)) == ("hidden", new, [3])
    editing.replace_op(ops.identity(new).producer, [new])
    assert new.name == "hidden"


def test_replacements_take_their_turns_in_the_sequence(ordered_ir):
    (x,) = floats(0)
    for _ in range(8):
        x += ops.relu(x)
        x += ops.init((), popxl.float32)
    for op in ordered_ir.main_graph.ops:
        if op.kind != "add_":
            with editing.inserting(before=op), editing.on_behalf_of(op):
                replacement = (x + 1) * 0.5
            editing.replace_op(op, replacement)
    assert max(len(op.constraints) for op in ordered_ir.main_graph.ops) < 4
    assert values(x) == [pytest.approx(1.5**16 - 1)]


def test_remove_output_reaches_every_kind_of_site(ir):
    graph = ir.create_graph(lambda a, b: (a + 1, a * b), S, S)
    other = ir.create_graph(lambda: (popxl.constant(7.0), popxl.constant(8.0)))
    sites = [
        ops.call_with_info(graph, 2, 3),
        ops.repeat_with_info(graph, 2, 2, 3),
        ops.conditional_with_info(popxl.constant(False), graph, other, [2, 3]),
    ]
    use = -sites[1].outputs[0]
    with refused(ValueError, "still an operand"):
        editing.remove_output(graph, 0)
    editing.erase_ops(use.producer)
    editing.remove_output(graph, -2)
    assert [values(*editing.site_info(site.op).outputs) for site in sites] == [[6], [12], [8]]


@pytest.mark.parametrize("ordered", [True, False])
def test_inlining_changes_no_value(ir, ordered):
    def fn(kept: TensorByRef, lost, same):
        kept += 10
        lost += kept
        return lost, same, popxl.constant(5.0)

    x, y = floats(1, 2)
    with popxl.in_sequence(ordered):
        with popxl.ipu(1), popxl.in_sequence():
            graph = ir.create_graph(fn, S, S, S)
        early, site = -x, ops.call_with_info(graph, x, y, x)
        results = [early, *(-t for t in (*site.outputs, x, y))]
    assert values(*results) == [-1, -13, -1, -5, -11, -2]
    site.op.tags["stage"] = 2
    added = editing.inline_call(site.op)
    assert values(*results) == [-1, -13, -1, -5, -11, -2]
    assert (graph.call_sites, ir.main_graph.called_graphs, {op.tags["stage"] for op in added}) == (
        (),
        (),
        {2},
    )
    assert {op.ipu for op in added if op.kind == "add_"} == {1}


def test_inlining_every_call_on_one_variable_adds_few_constraints(ir):
    def double(x: TensorByRef):
        x += x

    (x,), graph, reads = floats(1), ir.create_graph(double, S), []
    for _ in range(12):
        ops.call(graph, x.reshape_(()))
        reads.append(-x)
    for site in graph.call_sites[::2] + graph.call_sites[1::2]:
        editing.inline_call(site)
    assert max(len(op.constraints) for op in ir.main_graph.ops) < 6
    assert values(*reads) == [-(2**n) for n in range(1, 13)]


def test_a_site_info_follows_edits_to_the_outputs(ir):
    graph = ir.create_graph(lambda x: (x + 1, x + 2, x + 3), S)
    info, (first, second, third) = ops.call_with_info(graph, 0), graph.outputs
    assert info.graph_to_parent(third) is info.outputs[2]
    editing.remove_output(graph, 0)
    editing.replace_uses(third, first)
    editing.erase_ops(third.producer)
    assert (graph.outputs, values(info.graph_to_parent(first))) == ((second, first), [1])
    with refused(ValueError, "still an output"):
        editing.erase_ops(first.producer)


def test_a_by_reference_input_can_be_threaded_through_finished_graphs(ordered_ir):
    inner = ordered_ir.create_graph(ops.negate, S)
    outer = ordered_ir.create_graph(lambda x: ops.repeat(inner, 3, x), S)
    ops.repeat(outer, 2, 1)
    with inner:
        counter = popxl.graph_input(**S, by_ref=True)
        counter += 1
    with outer:
        passed = popxl.graph_input(**S)
    (count,) = floats(0)
    editing.site_info(*inner.call_sites).bind_input(counter, passed)
    editing.site_info(*outer.call_sites).bind_input(passed, count, modified=True)
    assert (outer.modified_inputs, values(count)) == ((passed,), [6])


def test_set_ipu_moves_a_site_with_its_own_copy_of_the_graphs_below(ir):
    inner = ir.create_graph(lambda x: x * 3, S)
    outer = ir.create_graph(lambda x: popxl.custom_op(lambda t: ops.call(inner, t)[0] + 1)(x), S)
    x, y = floats(1, 2)
    (stays,), (moved,) = ops.call(outer, x), ops.repeat(outer, 2, y)
    with popxl.io_tiles():
        plain = -floats(5)[0]
    assert (moved.ipu, y.ipu) == (0, 0)
    editing.set_ipu([moved.producer, plain.producer], 2)
    assert ([t.ipu for t in (x, stays, y, moved, plain)], plain.tile_set) == ([0, 0, 2, 2, 2], "io")
    assert (outer.call_sites, values(stays, moved, plain)) == ((stays.producer,), [4, 22, -5])


def test_a_hint_can_be_set_and_cleared(ir):
    (x,) = floats([[1]])
    op = (x @ x).producer
    for value in (0.25, None):
        editing.set_hint(op, "available_memory_proportion", value)
        assert op.attributes["available_memory_proportion"] == value
    for name, value in [("available_memory_proportion", 2), ("other", 1)]:
        with refused(ValueError):
            editing.set_hint(op, name, value)


@pytest.mark.parametrize(
    ("edit", "error"),
    [
        (lambda y, g: editing.erase_ops(y), TypeError),
        (lambda y, g: editing.erase_ops(g.ops), ValueError),
        (lambda y, g: editing.add_constraint(y.producer, g.ops), ValueError),
        (lambda y, g: editing.inserting().__enter__(), ValueError),
        (lambda y, g: editing.clone_ops(g.ops, {}), ValueError),
        (lambda y, g: editing.clone_ops(g.ops, {g.inputs[0]: popxl.constant(1)}), CoreError),
        (lambda y, g: editing.clone_ops(g.ops, {g.inputs[0]: 1.0}), TypeError),
        (lambda y, g: editing.clone_ops(popxl.Ir().main_graph, {}), TypeError),
        (lambda y, g: editing.replace_uses(y, g.inputs[0]), ValueError),
        (lambda y, g: editing.replace_uses(y, popxl.constant(1)), CoreError),
        (lambda y, g: editing.replace_uses(y, 1.0), TypeError),
        (lambda y, g: editing.replace_op(y.producer, []), ValueError),
        (lambda y, g: editing.replace_op(y.producer, y), CoreError),
        (lambda y, g: editing.remove_output(g, 1), IndexError),
        (lambda y, g: editing.remove_output(y, 0), TypeError),
        (lambda y, g: editing.rename(y, ""), ValueError),
        (lambda y, g: editing.set_ipu(y.producer, -1), ValueError),
        (lambda y, g: editing.site_info(y.producer), ValueError),
        (lambda y, g: editing.inline_call(y.producer), ValueError),
    ],
)
def test_a_refused_edit_changes_nothing(ir, edit, error):
    y, graph = ops.relu(*floats(1)), ir.create_graph(lambda x: -ops.sin(x), S)
    before = str(ir.main_graph), str(graph)
    with refused(error):
        edit(y, graph)
    assert (str(ir.main_graph), str(graph)) == before


def test_only_a_graph_that_nothing_runs_can_be_erased(ir):
    inner = ir.create_graph(ops.relu, spec(2))
    outer = ir.create_graph(lambda x: ops.call(inner, x), spec(2))
    with refused(ValueError, "still run by the call"):
        editing.erase_graph(inner)
    editing.erase_graph(outer)
    editing.erase_graph(inner)
    assert ir.graphs == (ir.main_graph,)
    with refused(ValueError, "still in its Ir"):
        editing.erase_graph(inner)


def test_no_backprop_survives_cloning_and_replacement(ir):
    x = popxl.variable(1.0)
    with popxl.no_backprop():
        frozen = ops.relu(x).producer
    editing.clone_ops(frozen, {})
    with editing.on_behalf_of(frozen):
        ops.gelu(x)
    ops.tanh(x)
    assert [op.differentiable for op in ir.main_graph.ops_from(frozen)] == [False, False, False, True]


def test_an_expansion_can_replace_its_op_and_leaves_the_ir_alone(ordered_ir):
    x = popxl.variable([[1.0, 2.0], [3.0, 4.0]])
    op = ops.einsum("ij,jk->ik", x, x).producer
    graph = editing.expansion_of(op)
    assert "matmul" in kinds(graph) and graph not in ordered_ir.graphs
    mapping = dict(zip(graph.inputs, op.inputs, strict=True))
    editing.clone_ops(graph.ops, mapping)
    assert values(mapping[graph.outputs[0]]) == [[[7, 10], [15, 22]]]
    assert editing.expansion_of(x.T_.producer) is None
