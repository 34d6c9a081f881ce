"""A model cut across replicas, with data parallelism beside it, trains to the weights of the plain model."""

import numpy as np
import pytest

import popxl
import popxl_addons as addons
from popxl import ops
from popxl_addons.layers import Embedding, LayerNorm, LayerNormDistributed, Linear
from popxl_addons.ops.cross_entropy_sharded_loss import cross_entropy_sharded_loss
from popxl_addons.ops.replicated_all_reduce_TP import (
    replicated_all_reduce_identical_grad_inputs as join,
)
from popxl_addons.ops.replicated_all_reduce_TP import (
    replicated_all_reduce_identical_inputs as fork,
)
from popxl_addons.optimizers import LAMB, SGD, clip_global_norm, reduce_over_replicas

VOCABULARY, WIDTH, HIDDEN, BATCH = 32, 6, 8, 12

# Each parameter's shape, and the axis that it is cut along.
PARAMETERS = {
    "embedding.weight": ((VOCABULARY, WIDTH), 0),
    "norm.weight": ((WIDTH,), None),
    "norm.bias": ((WIDTH,), None),
    "up.weight": ((WIDTH, HIDDEN), 1),
    "up.bias": ((HIDDEN,), 0),
    "inner_norm.weight": ((HIDDEN,), 0),
    "inner_norm.bias": ((HIDDEN,), 0),
    "down.weight": ((HIDDEN, WIDTH), 0),
}

rng = np.random.default_rng(0)
START = {name: rng.normal(size=shape).astype(np.float32) for name, (shape, _) in PARAMETERS.items()}
BATCHES = rng.integers(VOCABULARY, size=(4, 2, BATCH))


class Plain(addons.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = Embedding(popxl.float32, VOCABULARY, WIDTH), LayerNorm()
        self.up, self.inner_norm, self.down = Linear(HIDDEN), LayerNorm(), Linear(WIDTH, False)

    def build(self, tokens, labels):
        x = self.embedding(tokens)
        x = x + self.down(self.inner_norm(ops.gelu(self.up(self.norm(x)))))
        return addons.cross_entropy(x @ self.embedding.weight.T, labels)


class Parallel(addons.Module):
    def __init__(self, group):
        super().__init__()
        self.group, alike = group, group.transpose()
        self.embedding, self.norm = Embedding(popxl.float32, VOCABULARY, WIDTH, 0, alike), LayerNorm()
        self.up, self.down = Linear(HIDDEN // 2, True, alike), Linear(WIDTH, False, alike)
        self.inner_norm = LayerNormDistributed(group)

    def build(self, tokens, labels):
        x = join(self.embedding(tokens), group=self.group)
        hidden = self.inner_norm(ops.gelu(self.up(fork(self.norm(x), group=self.group))))
        x = x + join(self.down(hidden), group=self.group)
        logits = fork(x, group=self.group) @ self.embedding.weight.T
        return cross_entropy_sharded_loss(logits, labels, replica_grouping=self.group)


def trained(ir, model, optimizer, start, batches):
    with ir.main_graph, popxl.in_sequence():
        streams = [popxl.h2d_stream(batches.shape[-1:], popxl.uint32) for _ in range(2)]
        inputs = [ops.host_load(stream) for stream in streams]
        factories, graph = model.create_graph(*inputs)
        variables, (names, parameters) = factories.init(), graph.args.unpack()
        gradient = graph.autodiff(grads_required=parameters)
        site = graph.bind(variables).call_with_info(*inputs)
        grads = gradient.call(1.0, args=gradient.grad_graph_info.inputs_dict(site))
        hooks = [reduce_over_replicas("mean"), clip_global_norm(0.5)]
        optimizer(variables, 0.1, hooks=hooks).step(addons.NamedTensors.pack(names, grads))
    with popxl.Session(ir) as session:
        session.write_variables_data({variables[name]: value for name, value in start.items()})
        for batch in batches:
            session.run(dict(zip(streams, batch.astype(np.uint32), strict=True)))
    return {name: session.get_tensor_data(variables[name]) for name in names}


def cut(weights):
    axes = {name: axis for name, (_, axis) in PARAMETERS.items()}
    return {n: w if axes[n] is None else np.stack(np.split(w, 2, axes[n])) for n, w in weights.items()}


@pytest.mark.parametrize(("optimizer", "stride"), [(SGD, 1), (LAMB, 2)])
def test_the_weights_are_those_of_the_plain_run(optimizer, stride):
    expected = trained(popxl.Ir(), Plain(), optimizer, START, BATCHES)
    assert all(np.abs(expected[name] - START[name]).max() > 1e-3 for name in START)

    ir = popxl.Ir(replication=4)
    group = ir.replica_grouping(stride, 2)
    model = Parallel(group)
    offsets = model.embedding.offsets[group.transpose().assignment]
    batches = BATCHES.reshape(4, 2, 2, -1)[:, :, group.assignment] - offsets[:, None]
    actual = trained(ir, model, optimizer, cut(START), batches)
    for name, value in cut(expected).items():
        np.testing.assert_allclose(actual[name], value, atol=2e-5, err_msg=name)


def test_lint_finds_no_extension_in_what_graphcores_addons_also_have():
    def loss(x, w, labels):
        x = addons.ops.replicated_all_reduce_TP.replicated_all_reduce_identical_inputs(x)
        x = addons.ops.layer_norm_distributed.layer_norm_distributed(x, w, w)
        sharded = addons.ops.cross_entropy_sharded_loss.cross_entropy_sharded_loss(x, labels, labels)
        return sharded + addons.cross_entropy(x, labels)

    ir = popxl.Ir(2)
    with ir.main_graph, popxl.in_sequence():
        x, w = ops.init((3, 4), popxl.float32), popxl.variable(np.ones(4, np.float32))
        labels = ops.init((3,), popxl.int32)
        graph = ir.create_graph(loss, x, w, labels)
        gradient = addons.autodiff(graph, grads_required=graph.inputs[1:2])
        site = ops.call_with_info(graph, x, w, labels)
        (dw,) = gradient.call(1.0, args=gradient.grad_graph_info.inputs_dict(site))
        norm = addons.ops.grad_reduce_square_add.grad_reduce_square_add(dw, site.outputs[0])
        step = addons.optimizers.AdamOptimizerStep()
        factories, graph = step.create_graph(w, dw, lr=norm, global_norm=norm, global_norm_max=1.0)
        graph.bind(factories.init()).call(w, dw, norm, norm)
        assert popxl.lint(ir) == []
        ops.cross_entropy(x, labels)
    assert ["ops.cross_entropy" in finding.message for finding in popxl.lint(ir)] == [True]
