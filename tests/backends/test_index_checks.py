"""An index or a label out of range stops a run, with no option given."""

import inspect

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.backends import CpuBackend, PoplarBackend, ReferenceBackend
from popxl.compiler.program import functions_under
from popxl.compiler.target import Unsupported
from popxl.errors import BadValueError
from popxl.extending import check_indices, checked_cast
from popxl_addons.layers import Embedding
from popxl_addons.ops.cross_entropy_sharded_loss import cross_entropy_sharded_loss
from popxl_addons.ops.cross_entropy_sharded_wr_loss import cross_entropy_sharded_wr_loss
from tests.building import refused
from tests.ops.programs import BACKENDS, build, evaluate, gradients_of

TABLE = np.float32([1, 2, 3])
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def stops(match, function, *arrays, replicas=1):
    ir, feeds, _ = build(function, arrays, replicas)
    for backend in BACKENDS.values():
        options = popxl.CompilationOptions(backend=backend(), verify_passes=True)
        with popxl.Session(ir, options=options) as session, pytest.raises(BadValueError, match=match):
            session.run(feeds)


def gives(expected, function, *arrays, replicas=1):
    for results in evaluate(function, *arrays, replicas=replicas).values():
        np.testing.assert_allclose(results[0], expected, rtol=1e-5)


def engine_instructions(function, *arrays):
    options = popxl.CompilationOptions(backend=CpuBackend())
    main = options.backend.optimise(popxl.compiler.compile(build(function, arrays)[0], options), options)
    return [instruction for f in functions_under(main) for instruction in f.body]


@popxl.custom_op
def lookup(t, i):
    return ops.gather(t, i) * 2


def in_a_loop(t, i):
    return ops.repeat(popxl.gir().create_graph(lambda t, i: t + t[i], t, i), 2, t, i)[0]


LOOKUPS = {
    "gather": ops.gather,
    "tied_gather": ops.tied_gather,
    "subscript": lambda t, i: t[i],
    "two_subscripts": lambda t, i: ops.stack([t, t])[i * 0, i],
    "take_along_axis": lambda t, i: ops.take_along_axis(t, i, 0),
    "broadcast": lambda t, i: ops.gather(t, ops.broadcast_to(i, (4, 5))),
    "groupedgather": lambda t, i: ops.groupedgather(ops.stack([t, t]), ops.stack([i, i]), 1, 2),
    "gather_nd": ops.gather_nd,
    "sparse_matmul": lambda t, i: ops.sparse_matmul(t[:1], i, i, t[:, None], 1),
    "dynamic_slice": lambda t, i: ops.dynamic_slice(t, i, [0], [2], False),
    "float_start": lambda t, i: ops.dynamic_slice(t, ops.cast(i, popxl.float32), [0], [1], False),
    "dynamic_update": lambda t, i: ops.dynamic_update(t, i, t[:1], [0], [1], False),
    "dynamic_update_": lambda t, i: ops.dynamic_update_(t, i, t[:1], [0], [1], False),
    "nll_loss": lambda t, i: ops.nll_loss(t[None], i, ignore_index=-100),
    "fused_loss": lambda t, i: ops.nll_loss_with_softmax_grad(t[None], i)[1],
    "cross_entropy": lambda t, i: ops.cross_entropy(t[None], i),
    "cross_entropy_with_grad": lambda t, i: addons.cross_entropy_with_grad(t[None], i)[1],
    "across_ipus": lambda t, i: cross_entropy_sharded_wr_loss([t[None, :2], t[None, 2:]], [i, i]),
    "custom_op": lookup,
    "loop": in_a_loop,
    "check_indices": lambda t, i: check_indices(i, 3),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_every_lookup_takes_its_range_and_nothing_else(name):
    for good in (0, 2):
        np.testing.assert_allclose(*evaluate(LOOKUPS[name], TABLE, np.int32([good])).values(), rtol=1e-5)
    for bad in (-1, 3):
        stops(f"at .*py:.* from 0 to 2.*but got {bad}", LOOKUPS[name], TABLE, np.int32([bad]))


def test_the_error_names_the_line_the_value_and_the_fix():
    def model(t, i):
        with popxl.name_scope("head"):
            return ops.gather(t, i)

    line = inspect.getsourcelines(model)[1] + 2
    message = rf"gather at .*py:{line} \(in head\) needs an index from 0 to 2, but got 7 at position \(1,\)"
    indices = np.int32([[0, 1, 2], [0, 7, 9]])
    stops(rf"{message} on replica 1. 2 of 3 .*zero_OOR=True", model, [TABLE, TABLE], indices, replicas=2)
    stops("needs a label .* got -100.*ignore_index=-100", ops.cross_entropy, TABLE, np.int32(-100))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_every_integer_dtype(dtype):
    limits, good = np.iinfo(dtype), np.arange(67).astype(dtype) % 3
    gives(TABLE[good], ops.gather, TABLE, good)
    for bad in {limits.min, limits.max, 2 ** (limits.bits // 2) + 1} - {0}:
        indices = good.copy()
        indices[-1] = bad
        stops(rf"got {bad} at position \(66,\)", ops.gather, TABLE, indices)


class WithoutChecks(ReferenceBackend):
    def cost(self, query):
        return Unsupported("not here") if query.kind == "any_outside" else super().cost(query)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64"])
def test_a_back_end_without_the_check_gets_it_under_debug(dtype):
    ir, feeds, (sink,) = build(lambda t: check_indices(t, 3, -100), [np.zeros(3, dtype)])
    good, bad = ({next(iter(feeds)): np.array([0, last, -100]).astype(dtype)} for last in (2, 3))
    options = popxl.CompilationOptions(backend=WithoutChecks())
    with popxl.Session(ir, options=options) as session:
        assert session.run(bad)[sink][1] == 3
    with popxl.Session(ir, options=options, debug="index") as session:
        assert session.run(good)[sink][1] == 2
        with pytest.raises(BadValueError, match="but got 3"):
            session.run(bad)


def test_a_table_may_be_longer_than_its_indices_reach_or_empty():
    table = np.arange(300, dtype=np.float32)
    gives([255], ops.gather, table, np.uint8([255]))
    stops("got -1", ops.gather, table, np.int8([-1]))
    stops("empty, but got 0", ops.gather, table[:0], np.int32([0]))


def test_an_ignored_label_may_wrap_but_not_onto_a_class():
    labels = np.int64([-100, 1]).astype(np.uint32)
    gives(-np.log(2), lambda p, i: ops.nll_loss(p, i, -100), np.stack([TABLE, TABLE]), labels)
    with popxl.Ir().main_graph, refused(ValueError, "-100 is 156 in uint8, which names a class"):
        ops.cross_entropy(popxl.constant(np.ones(200)), popxl.constant(1, popxl.uint8), -100)


@pytest.mark.parametrize("loss", [ops.nll_loss, ops.cross_entropy])
def test_a_gradient_checks_the_labels_of_a_loss_that_never_runs(loss):
    def gradient(t, i):
        graph = popxl.gir().create_graph(loss, t, i)
        info = popxl.transforms.autodiff(graph, grads_required=graph.inputs[:1])
        given = dict(zip(graph.inputs, (t, i), strict=True))
        return ops.call(info.graph, 1.0, *[given[c.fwd_tensor] for c in info.expected_inputs[1:]])

    stops("needs a label", gradient, TABLE, np.int32(3))


def test_only_the_branch_that_runs_is_checked():
    def guarded(t, taken):
        bad = popxl.gir().create_graph(lambda t: ops.gather(t, popxl.constant([5])), t)
        good = popxl.gir().create_graph(lambda t: t[:1], t)
        return ops.conditional(taken, bad, good, [t], [t])

    gives([1], guarded, TABLE, np.bool_(False))
    stops("got 5", guarded, TABLE, np.bool_(True))


def test_indices_are_checked_again_once_they_change():
    def twice(t, i):
        first = ops.gather(t, i)
        i += 1
        return first + ops.gather(t, i)

    gives([5], twice, TABLE, np.int32([1]))
    stops("got 3", twice, TABLE, np.int32([2]))


def test_a_training_step_has_one_check_which_precedes_every_update():
    def step(x, label):
        steps, w = popxl.variable(0.0), popxl.variable(TABLE)
        steps += 1
        (gradient,) = gradients_of(ops.cross_entropy, 2, [0])(w * x, label, popxl.constant(1.0))
        return ops.scaled_add_(w, gradient, b=-0.1)

    body = engine_instructions(step, TABLE, np.int32(1))
    (check,) = [n for n, i in enumerate(body) if i.kind.name == "call_host"]
    assert not [view for i in body[:check] for view in i.written if view.buffer.role == "variable"]


def test_constant_indices_and_unused_lookups_cost_nothing():
    def model(t, i):
        ops.gather(t, check_indices(i * 2, 3))
        return ops.dynamic_update_(t, popxl.constant(2), t[[0]], [0], [1], True)

    assert not {"any_outside", "call_host"} & {
        i.kind.name for i in engine_instructions(model, TABLE, np.int32(9))
    }


def test_checks_change_no_estimate_and_no_export():
    plain, checked = (
        build(function, [TABLE, np.int32([1])])[0]
        for function in (ops.gather, lambda t, i: ops.gather(t, check_indices(i, 3, i)))
    )
    assert popxl.estimate(plain).cycles == popxl.estimate(checked).cycles
    program = popxl.compiler.compile(checked, popxl.CompilationOptions(backend=PoplarBackend()))
    assert "call_host" not in str(program)


@pytest.mark.parametrize(
    ("old", "new", "good", "bad"),
    [
        ("int64", "int32", [-(2**31), 2**31 - 1], [2**31, -(2**31) - 1]),
        ("int32", "uint64", [0, 2**31 - 1], [-1]),
        ("uint64", "int8", [0, 127], [128, 2**64 - 1]),
    ],
)
def test_a_checked_cast(old, new, good, bad):
    def cast(t):
        return checked_cast(t, popxl.dtype.as_dtype(new))

    gives(good, cast, np.array(good, old))
    for value in bad:
        stops(f"got {value}", cast, np.array([value], old))


def embedded(ids):
    grouping = popxl.gir().replica_grouping(group_size=1)
    factories, graph = Embedding(popxl.float32, 40, 2, replica_grouping=grouping).create_graph(ids)
    return graph.bind(factories.init()).call(ids)


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_an_id_may_lie_outside_its_shard_but_not_outside_the_vocabulary(dtype):
    def shifted(*ids):
        return (np.array(ids) - Embedding.get_offsets(40, 2)[:, None]).astype(dtype)

    for (rows,) in evaluate(embedded, shifted(0, 31, 32, 39), replicas=2).values():
        assert rows.any(-1).tolist() == [[True, True, False, False], [False, False, True, True]]
    for bad in (-1, 40, 64):
        stops("The vocabulary has 40 ids", embedded, shifted(0, bad), replicas=2)


def test_the_gradient_of_an_embedding_needs_no_saved_activation(ir):
    _, graph = Embedding(popxl.float32, 40, 2).create_graph(popxl.TensorSpec((3,), popxl.int32))
    addons.autodiff(graph, grads_required=[graph.args.weight])
    assert len(graph.graph.outputs) == 1


def test_the_rows_that_pad_a_table_are_no_ids():
    stops("needs an id from 0 to 39, but got 40", embedded, np.int32([40]))


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_a_label_may_lie_outside_its_shard_but_not_outside_the_classes(dtype):
    def arrays(*labels):
        shifted = (np.array([*labels, -100]) - [[0], [3]]).astype(dtype)
        return np.zeros((2, len(labels), 3), np.float32), shifted[:, :-1], shifted[:, -1]

    gives([np.log(6)] * 2, cross_entropy_sharded_loss, *arrays(0, 5, -100), replicas=2)
    for bad in (-1, 6):
        stops("needs a label", cross_entropy_sharded_loss, *arrays(0, bad), replicas=2)
