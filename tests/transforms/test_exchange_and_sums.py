import pytest

import popxl
from popxl import ops, transforms
from tests.building import floats, kinds, refused, spec, store, values


def load():
    return ops.host_load(popxl.h2d_stream((), popxl.float32))


def exchanges(graph):
    """A letter per transfer, the same for those of one exchange."""
    tags = [op.tags.get("exchange", op) for op in graph.ops if op.channel]
    return "".join("abcdef"[list(dict.fromkeys(tags)).index(tag)] for tag in tags)


@pytest.mark.parametrize(
    ("block", "ordered", "expected"),
    [
        (lambda x: (load(), store(x), load()), False, "aaa"),
        (lambda x: (load(), ops.init((), popxl.float32), load()), False, "aa"),
        (lambda x: (load(), load(), -x, load(), store(x)), False, "aabb"),
        (lambda x: (store(load()), load()), False, "abb"),
        (lambda x: (load(), load()), True, "ab"),
        (lambda x: (store(x), store(x)), True, "aa"),
    ],
)
def test_what_merges(ir, block, ordered, expected):
    with popxl.in_sequence(), transforms.merge_exchange(), popxl.in_sequence(ordered):
        block(*floats(1))
    assert exchanges(ir.main_graph) == expected


def test_a_store_waits_for_a_load_into_its_tensor(ir):
    buffer, t = popxl.remote_buffer((), popxl.float32), ops.init((), popxl.float32)
    with popxl.in_sequence(), popxl.merge_exchange():
        ops.remote_load_(buffer, 0, t)
        store(t)
        ops.remote_store(buffer, 0, t)
    assert exchanges(ir.main_graph) == "abb"


def test_a_block_merges_only_its_own_transfers_of_its_own_graph(ir):
    load()
    with popxl.merge_exchange():
        load()
        inner = ir.create_graph(lambda: (load(), load()))
        load()
    load()
    assert (exchanges(ir.main_graph), exchanges(inner)) == ("abbc", "ab")


def test_an_io_tile_exchange_is_one_step_of_a_sequence_and_changes_no_value(ordered_ir):
    ordered_ir.num_host_transfers = 2
    source = popxl.h2d_stream((), popxl.float32)
    with popxl.io_tile_exchange():
        a, b = ops.host_load(source), ops.host_load(source)
    sink = store(ops.io_tile_copy(a) - ops.io_tile_copy(b))
    assert (a.tile_set, b.producer.constraints, exchanges(popxl.gcg())) == ("io", (), "aab")
    with popxl.Session(ordered_ir, warn_unused_slots=False) as session:
        assert session.run({source: [5, 3]})[sink][0] == 2


@pytest.mark.parametrize("block", [lambda: store(load()), lambda: -load()])
def test_an_io_tile_exchange_of_two_steps_is_refused(ir, block):
    with refused(RuntimeError, "2 steps"), popxl.io_tile_exchange():
        block()
    with transforms.io_tile_exchange(verify_overlap=False):
        block()


def test_decompose_sum_adds_each_operand_as_soon_as_it_exists(ir):
    with popxl.ipu(1):
        info = transforms.autodiff(ir.create_graph(lambda x: (x * 2, x * 3, x * 4, x), spec()))
    graph, name = info.graph, info.graph.outputs[0].name
    assert kinds(graph) == ["mul", "mul", "mul", "add_n"]
    with popxl.ipu(5), popxl.in_sequence():
        assert transforms.decompose_sum(graph) is graph
    assert kinds(graph) == ["mul", "init", "add", "add", "mul", "add", "mul", "add"]
    assert ({op.ipu for op in graph.ops}, graph.outputs[0].name) == ({1}, name)
    assert values(*ops.call(graph, 1, 10, 100, 1000)) == [1432]


def test_decompose_sum_leaves_other_sums_alone(ir):
    graph = transforms.autodiff(ir.create_graph(lambda x, y: x * x + y, spec(), spec(3))).graph
    before = kinds(graph)
    assert {"add_n", "sum"} <= set(before) and kinds(transforms.decompose_sum(graph)) == before
    with refused(TypeError):
        transforms.decompose_sum(ir)


def test_decompose_sum_reads_an_operand_after_the_write_to_it(ordered_ir):
    parts = [-x for x in floats(1, 2, 4)]
    parts[0] += 100
    total = ops.identity(ops.arithmetic.add_n(*parts))
    parts[1] += 1000
    assert "add_n" not in kinds(transforms.decompose_sum(popxl.gcg()))
    assert values(total) == [93]
