import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons import NamedReplicaGrouping, NamedTensors, rts
from popxl_addons.optimizers.adam import AdamOptimizerStep


@pytest.fixture
def pod():
    with popxl.Ir(replication=4).main_graph as main:
        main.ir.options.numIOTiles = 32
        yield main.ir


def results(ir, *tensors):
    streams = [popxl.d2h_stream(t.shape, t.dtype) for t in tensors]
    for stream, t in zip(streams, tensors, strict=True):
        ops.host_store(stream, t if t.tile_set == "compute" else ops.io_tile_copy(t))
    with popxl.Session(ir) as session:
        outputs = session.run()
    return [outputs[stream] for stream in streams]


def factories_of(grouping=None, **arrays):
    return addons.NamedVariableFactories(
        **{name: addons.VariableFactory(values, replica_grouping=grouping) for name, values in arrays.items()}
    )


def test_buffers_are_sharded_as_asked(pod):
    def layout(spec, *args):
        buffer = addons.create_remote_buffer(spec, 3, *args)
        assert (buffer.entries, buffer.tensor_dtype) == (3, popxl.float16)
        return buffer.tensor_shape, buffer.meta_shape

    spec, pairs = popxl.TensorSpec((2, 6), popxl.float16), pod.replica_grouping(group_size=2)
    assert layout(spec) == ((3,), (2, 6))
    assert layout(spec, pairs) == layout(spec, None, 2) == ((6,), (2, 6))
    assert layout(spec, None, 1) == ((2, 6), ())
    assert layout(popxl.TensorSpec((5,), popxl.float16, (10,))) == ((5,), (10,))
    with pytest.raises(ValueError, match="4 equal shards"):
        layout(popxl.TensorSpec((6,), popxl.float16))


def test_the_number_of_shards_can_be_given_by_name(pod):
    factories = addons.NamedVariableFactories(fc=factories_of(w=[np.ones((2, 4))], b=[np.ones(4)]))

    def shapes(*choice):
        return [b.tensor_shape for b in addons.named_variable_buffers(factories, 1, *choice).values_flat()]

    assert shapes() == shapes(4) == shapes({}) == [(2,), (1,)]
    assert shapes(False) == shapes(1) == [(2, 4), (4,)]
    assert shapes({"fc.b": 2}) == [(2,), (2,)]
    for bad in (0, 3, 8, "all", None, {"fc.w": 2.0}):
        with pytest.raises(ValueError, match="must"):
            shapes(bad)
    with pytest.raises(ValueError, match=r"odd, of the shape \(3,\)"):
        addons.named_variable_buffers(factories_of(odd=[np.ones(3)]))


@pytest.mark.parametrize("io", [False, True])
@pytest.mark.parametrize("assignment", [[0, 0, 0, 0], [0, 1, 0, 1], [0, 1, 1, 0]])
def test_remote_variables_are_loaded_and_gathered_by_entry(io, assignment, pod):
    grouping = pod.replica_grouping_from_assignments(assignment)
    values = np.arange(2 * grouping.num_groups * 8, dtype=np.int32).reshape(-1, 2, 4)
    factories = factories_of(grouping, z=values, a=-values[:, 0, :3])
    buffers = addons.named_variable_buffers(factories, shard_over_dict={"a": False})
    load, names = addons.load_remote_graph(buffers, 2, io)
    for entry in range(2):
        factories.init_remote(buffers, entry, f"layer{entry}")
    shards = NamedTensors.pack(names, load.call(1))
    gather, gathered_names = rts.all_gather_replica_sharded_graph(shards, io, factories.replica_groupings)
    whole = gather.bind(shards).call()
    assert names == gathered_names == ["a", "z"]
    assert {t.tile_set for t in shards.tensors} == {"io" if io else "compute"}
    assert {t.tile_set for t in whole} == {"compute"}
    assert len({op.tags["exchange"] for op in load.graph.ops}) == 1
    a, z = results(pod, *whole)
    second = values[grouping.num_groups :][assignment]
    assert_array_equal(z, second)
    assert_array_equal(a, -second[:, 0, :3])


def test_tensors_are_stored_inline_or_by_a_graph(ir):
    tensors = NamedTensors(b=popxl.variable([1, 2]), a=popxl.variable(3.0))
    buffers = addons.named_buffers(tensors)
    store = addons.store_remote_graph(buffers, entries=3)
    assert store.graph.inputs[1:] == (store.args.a, store.args.b)
    store.bind(tensors).call(2)
    addons.store_remote(buffers, tensors.map(ops.negate), 1)
    with pytest.raises(KeyError, match="no tensor for the buffers b"):
        addons.store_remote(buffers, tensors.filter_keys(["a"]))
    loaded = [addons.load_remote(buffers, entry) for entry in (1, 2)]
    found = results(ir, loaded[0].a, loaded[0].b, loaded[1].a, loaded[1].b)
    assert [array.tolist() for array in found] == [-3, [-1, -2], 3, [1, 2]]


@pytest.mark.parametrize("io", [False, True])
@pytest.mark.parametrize(("op", "reduce"), [("add", np.sum), ("mean", np.mean)])
def test_reductions_leave_each_replica_its_slice(op, reduce, io, pod):
    data = np.random.default_rng(0).integers(0, 99, (4, 2, 4)).astype(np.float32)
    own = pod.replica_grouping(group_size=1)
    t, odd = popxl.variable(data, replica_grouping=own), popxl.variable(data[:, 0, :3], replica_grouping=own)
    tensors = NamedTensors(quarter=t, half=t, whole=t, odd=odd)
    groups = NamedReplicaGrouping(half=pod.replica_grouping(stride=2), whole=own)
    graph, names = rts.reduce_replica_sharded_graph(tensors, op, io, groups)
    reduced = NamedTensors.pack(names, graph.bind(tensors).call())
    for name, t in reduced.to_dict().items():
        assert t.spec == rts.replica_sharded_spec(tensors[name], groups.to_dict().get(name))
        assert t.tile_set == ("io" if io else "compute")
    assert (reduced.half.meta_shape, reduced.odd.meta_shape) == ((2, 4), ())
    found, total = dict(zip(names, results(pod, *reduced.values()), strict=True)), reduce(data, axis=0)
    assert_array_equal(found["quarter"], total.reshape(4, 2))
    assert_array_equal(found["half"], total[[0, 0, 1, 1]])
    assert_array_equal(found["whole"], [total] * 4)
    assert_array_equal(found["odd"], [total[0, :3]] * 4)


# Training a stack of layers, whose weights and Adam state live in remote buffers with a row for each layer.

LAYERS, WIDTH, BATCH, STEPS, LR = 2, 6, 8, 4, 0.05
RANDOM = np.random.default_rng(1)
FIRST_W = RANDOM.normal(0, 0.5, (LAYERS, WIDTH, WIDTH)).astype(np.float32)
FIRST_B = RANDOM.normal(0, 0.5, (LAYERS, WIDTH)).astype(np.float32)
BATCHES = RANDOM.normal(size=(STEPS, BATCH, WIDTH)).astype(np.float32)


class Layer(addons.Module):
    def build(self, x):
        return ops.tanh(x @ self.add_variable_input("w", FIRST_W) + self.add_variable_input("b", FIRST_B))


def trained_by_numpy():
    """Adam on half the mean squared length of the output."""
    weights = {"w": FIRST_W.astype(float), "b": FIRST_B.astype(float)}
    m, v = ({key: np.zeros_like(value) for key, value in weights.items()} for _ in range(2))
    for step, batch in enumerate(BATCHES, start=1):
        xs = [batch]
        for w, b in zip(*weights.values(), strict=True):
            xs.append(np.tanh(xs[-1] @ w + b))
        dx, grads = xs[-1] / BATCH, {key: np.empty_like(value) for key, value in weights.items()}
        for layer in reversed(range(LAYERS)):
            dz = dx * (1 - xs[layer + 1] ** 2)
            grads["w"][layer], grads["b"][layer], dx = xs[layer].T @ dz, dz.sum(0), dz @ weights["w"][layer].T
        for key, grad in grads.items():
            m[key], v[key] = 0.9 * m[key] + 0.1 * grad, 0.999 * v[key] + 0.001 * grad**2
            direction = m[key] / (1 - 0.9**step) / (np.sqrt(v[key] / (1 - 0.999**step)) + 1e-5)
            weights[key] -= LR * (direction + 0.01 * weights[key])
    return weights


def remote_training(replicas, shards, io=False):
    ir = popxl.Ir(replication=replicas)
    ir.options.numIOTiles = 32
    with ir.main_graph, popxl.in_sequence():
        inputs = addons.InputStreams(x=((BATCH // replicas, WIDTH), popxl.float32))
        factories, forward = Layer().create_graph(inputs.x.spec)
        backward = popxl.transforms.autodiff(forward.graph)
        group = ir.replica_grouping(group_size=shards)
        groups = NamedReplicaGrouping.build_groups(factories.keys_flat(), group)
        steps = {}
        everything = addons.NamedVariableFactories(model=factories, adam=addons.NamedVariableFactories())
        for key, t in forward.args.to_dict().items():
            spec = rts.replica_sharded_spec(t, group)
            state, steps[key] = AdamOptimizerStep().create_graph(
                spec, spec, lr=LR, first_order_dtype=popxl.float32
            )
            everything.adam.insert(key, state)
        counts = {key: 1 if np.prod(f.shape) % shards else shards for key, f in everything.to_dict().items()}
        buffers = addons.named_variable_buffers(everything, LAYERS, counts)
        variables = NamedTensors.pack(
            range(LAYERS), [everything.init_remote(buffers, n) for n in range(LAYERS)]
        )
        load, names = addons.load_remote_graph(buffers, use_io_tiles=io)
        store = addons.store_remote_graph(buffers)

        x, sites = ops.host_load(inputs.x), []
        for layer in range(LAYERS):
            loaded = NamedTensors.pack(names, load.call(layer)).model
            gather, keys = rts.all_gather_replica_sharded_graph(loaded, io, groups)
            sites.append(forward.bind(NamedTensors.pack(keys, gather.bind(loaded).call())).call_with_info(x))
            x = sites[-1].outputs[0]
        dx = x / len(x)
        reduce, keys = rts.reduce_replica_sharded_graph(forward.args, "mean", shard_groups=groups)
        for layer in reversed(range(LAYERS)):
            dx, dw, db = ops.call(backward.graph, dx, inputs_dict=backward.inputs_dict(sites[layer]))
            grads = NamedTensors.pack(keys, reduce.bind(NamedTensors(w=dw, b=db)).call())
            held = addons.load_remote(buffers, layer)
            for key, step in steps.items():
                step.bind(held.adam[key]).call(held.model[key], grads[key])
            store.bind(held).call(layer)
    assert buffers.model.w.tensor_shape == ((WIDTH * WIDTH // shards,) if shards > 1 else (WIDTH, WIDTH))
    return addons.TaskSession(inputs, [], variables, ir=ir)


def train(session, batches):
    replicas = session.ir.replication_factor
    with session:
        for batch in batches:
            session.run({session.inputs.x: batch.reshape(replicas, -1, WIDTH) if replicas > 1 else batch})
    return session.get_named_tensors_data()


def assert_matches_numpy(data):
    for key, wanted in trained_by_numpy().items():
        assert_allclose([data[layer].model[key] for layer in range(LAYERS)], wanted, atol=2e-5)


@pytest.mark.parametrize(
    ("replicas", "shards", "io"), [(1, 1, False), (4, 1, False), (4, 2, False), (4, 4, True)]
)
def test_sharded_training_gives_the_plain_weights(replicas, shards, io):
    assert_matches_numpy(train(remote_training(replicas, shards, io), BATCHES))


def test_a_sharded_run_resumes_on_another_number_of_replicas(tmp_path):
    first, second = remote_training(4, 4), remote_training(2, 2)
    train(first, BATCHES[:2])
    first.save_checkpoint(tmp_path)
    second.load_checkpoint(tmp_path, "error")
    assert_matches_numpy(train(second, BATCHES[2:]))
