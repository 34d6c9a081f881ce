"""The forms of the addons' API that Graphcore's applications use."""

import importlib

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal

import popxl
import popxl_addons as addons
from popxl import ops
from popxl.errors import ShapeError
from popxl_addons import debugging, layers, rts
from popxl_addons.ops import fp8_utils, static_sparse_ops
from popxl_addons.ops import replicated_strided_collectives as strided
from popxl_addons.ops.linear_layout import linear_layout
from tests.building import spec

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def values(ir, *tensors):
    sinks = [addons.host_store(t) for t in tensors]
    with popxl.Session(ir) as session:
        results = session.run()
    return [results[sink] for sink in sinks]


def test_a_sharded_step_that_zips_sorted_tensors_updates_each_weight_with_its_own_gradient():
    keys = [f"w{n}" for n in range(12)]
    start, gradients = {key: normal(2, 2) for key in keys}, {key: normal(2, 2, 2) for key in keys}
    ir = popxl.Ir(replication=2)
    with ir.main_graph, popxl.in_sequence():
        factories = addons.NamedVariableFactories.from_dict(
            {key: addons.VariableFactory(start[key].copy, name=key) for key in keys}
        )
        shards = {key: 1 if key in ("w1", "w7") else 2 for key in keys}
        buffers = addons.named_variable_buffers(factories, shard_over_dict=shards)
        variables = factories.init_remote(buffers)
        alone, reduced = ir.replica_grouping(group_size=1), {}
        for key in reversed(keys):
            own = popxl.variable(gradients[key].astype(np.float16), name=f"g.{key}", replica_grouping=alone)
            wide = ops.cast(own, popxl.float32)
            is_whole = shards[key] == 1
            reduce = strided.replicated_all_reduce_strided if is_whole else rts.reduce_replica_sharded_tensor
            reduced[key] = reduce(wide, "mean")
        load, names = addons.load_remote_graph(buffers)
        for weights in (addons.load_remote(buffers), addons.NamedTensors.pack(names, load.call(0))):
            assert list(weights.tensors) == weights.unpack()[1]
        pairs = zip(weights.tensors, addons.NamedTensors.from_dict(reduced).tensors, strict=True)
        updated = addons.NamedTensors.pack(names, [ops.scaled_add_(w, g, b=-0.5) for w, g in pairs])
        addons.store_remote(buffers, updated)
        gather, names = rts.all_gather_replica_sharded_graph(updated)
        whole = addons.NamedTensors.pack(names, gather.bind(updated).call())
        sinks = [addons.host_store(t) for t in whole.map(lambda t: t.T).tensors]
    with popxl.Session(ir) as session:
        results = session.run()
    for key, sink in zip(sorted(keys), sinks, strict=True):
        expected = start[key] - 0.5 * gradients[key].astype(np.float16).astype(np.float32).mean(0)
        assert_allclose(results[sink], [expected.T] * 2, atol=1e-6)
        assert_allclose(session.get_tensor_data(variables[key]), expected, atol=1e-6)


@pytest.mark.parametrize(("rows", "shape"), [((6,), (2, 3)), ((6,), (6, 1)), ((2, 3), (6,))])
def test_the_fused_losses_take_labels_of_any_shape(ir, rows, shape):
    logits, classes, scales = normal(6, 5), np.int32([4, 0, 2, 1, 0, 3]), normal(6)
    x, labels = popxl.constant(logits.reshape(*rows, 5)), popxl.constant(classes.reshape(shape))
    scale, probs = popxl.constant(scales.reshape(shape)), ops.softmax(x, -1)
    fused = ops.nll_loss_with_softmax_grad(probs, labels, scale, 0, "none")
    results = values(ir, *fused, *addons.cross_entropy_with_grad(x, labels, scale, 0, "none"))
    twin = torch.tensor(logits, requires_grad=True)
    losses = torch.nn.functional.cross_entropy(
        twin, torch.tensor(classes).long(), ignore_index=0, reduction="none"
    )
    (losses * torch.tensor(scales)).sum().backward()
    for loss, gradient in (results[:2], results[2:]):
        assert (loss.shape, gradient.shape) == (shape, x.shape)
        assert_allclose(loss.ravel(), losses.detach(), atol=1e-4)
        assert_allclose(gradient.reshape(6, 5), twin.grad, atol=1e-5)
    with pytest.raises(ShapeError, match="one per row"):
        ops.nll_loss(probs, labels)
    with pytest.raises(ShapeError, match="must be 6 labels"):
        addons.cross_entropy_with_grad(x, popxl.constant(classes[:5]))


def test_a_dict_by_stream_stands_for_its_keys(ir):
    array, source, x = addons.host_load(np.float32([1, 2]), popxl.float32, "source")
    sink, feed = addons.host_store(x * 2), {source: array}
    with addons.TaskSession(feed, {"twice": sink}, addons.NamedTensors(), ir=ir) as session:
        assert (session.inputs.items(), session.outputs.items()) == (
            [(source.tensor_id, source)],
            [("twice", sink)],
        )
        assert session.run(feed)[sink].tolist() == [2, 4]


def test_the_float8_layouts_agree_with_ml_dtypes():
    layouts = {
        ml_dtypes.float8_e4m3fnuz: fp8_utils.float8_143_def,
        ml_dtypes.float8_e5m2fnuz: fp8_utils.float8_152_def,
    }
    for dtype, layout in layouts.items():
        info = ml_dtypes.finfo(dtype)
        assert layout[:7] == (
            info.nexp,
            info.nmant,
            1 - info.minexp,
            True,
            False,
            float(info.max),
            info.maxexp - 1,
        )
        assert 2.0**layout.min_exp == float(info.smallest_subnormal)


def test_op_modules_can_be_imported_with_their_names_doubled():
    from popxl_addons.ops.rotary_pos_embed.rotary_pos_embed import rotary_pos_embed

    assert rotary_pos_embed is addons.ops.rotary_pos_embed.rotary_pos_embed and callable(rotary_pos_embed)
    names = """replicated_all_reduce_TP layer_norm_distributed group_quantize_decompress grad_reduce_square_add
        linear_layout fp8_mse_scale cross_entropy_sharded_loss cross_entropy_sharded_wr_loss"""
    for name in names.split():
        assert importlib.import_module(f"popxl_addons.ops.{name}.{name}") is getattr(addons.ops, name)


def test_a_product_with_a_random_sparse_matrix(ir):
    dense, x = normal(40, 30), normal(3, 40)
    before = dense.copy()
    assert static_sparse_ops.random_sparse(dense, 0.25) is dense
    assert 0.15 < np.mean(dense != 0) < 0.35 and np.all((dense == 0) | (dense == before))
    assert np.count_nonzero(static_sparse_ops.random_sparse(before.T, 0)) == 1
    lhs, rhs = linear_layout(popxl.constant(x), bs=4), scipy.sparse.csr_matrix(dense)
    assert_allclose(
        *values(ir, static_sparse_ops.dense_const_sparse_matmul(lhs, rhs, 30)), x @ dense, atol=1e-5
    )
    with pytest.raises(ShapeError, match="output_cols is 40"):
        static_sparse_ops.dense_const_sparse_matmul(lhs, rhs, 40)


def test_conv2d_takes_a_pad_type(ir):
    image = normal(1, 2, 5, 5)
    x, results, expected = popxl.constant(image), [], []
    for pad_type, pads in {"same_upper": (0, 1, 0, 1), "same_lower": (1, 0, 1, 0), "valid": (0,) * 4}.items():
        _, graph = layers.Conv2D(3, 2, paddings=pad_type, bias=False).create_graph(x)
        weight = normal(3, 2, 2, 2)
        results += ops.call(graph.graph, x, weight)
        expected.append(
            torch.conv2d(torch.nn.functional.pad(torch.tensor(image), pads), torch.tensor(weight))
        )
    for ours, theirs in zip(values(ir, *results), expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-5)
    with pytest.raises(ValueError, match="same_upper"):
        layers.Conv2D(3, 2, paddings="same")


def test_inputs_from_a_list_of_factories_and_from_one(ir):
    def factory(value, name=None):
        return addons.VariableFactory(lambda: np.float32([value]), name=name)

    class Scaled(addons.Module):
        def build(self, x):
            self.scales = addons.Module.from_variable_factories([factory(2), factory(3, "three")])
            assert (
                list(self.scales) == [self.scales[0], self.scales[-1]] == [self.scales["0"], self.scales[1]]
            )
            shift = self.add_variable_factory(factory(5, "shift")) + self.add_variable_factory(
                factory(7), "more"
            )
            with pytest.raises(ValueError, match="has no name"):
                self.add_variable_factory(factory(0))
            with pytest.raises(TypeError, match="comes first"):
                self.add_variable_factory("last", factory(1))
            return x * self.scales[0] - self.scales[1] + shift + self.add_variable_factory(factory(1), "last")

    factories, graph = Scaled().create_graph(spec(1))
    assert factories.keys_flat() == ["scales.0", "scales.1", "shift", "more", "last"]
    assert values(ir, *graph.bind(factories.init()).call(popxl.constant([10.0])))[0].tolist() == [30]


def test_modules_with_the_same_hash_share_a_graph(ir):
    cache = addons.GraphCache()

    class Times(addons.Module):
        def __init__(self, factor):
            super().__init__(cache=cache)
            self.factor = factor

        def __hash__(self):
            return hash(self.factor)

        def build(self, x):
            return x * self.factor

    class Other(Times):
        pass

    for trace in (cache.create_graph, lambda module, x: module.create_graph(x)[1].graph):
        first, *others = (trace(module, spec(1)) for module in (Times(2), Times(2), Times(3), Other(2)))
        assert [graph is first for graph in others] == [True, False, False]


def test_print_text_prints_a_tensor_too(ir, capfd, monkeypatch):
    monkeypatch.setenv("MODEL_LOG_LEVEL", "INFO")
    step = popxl.variable([1234])
    debugging.print_text("hidden", step)
    debugging.print_text("step", step, "INFO")
    values(ir)
    printed = "".join(capfd.readouterr())
    assert "step" in printed and "1234" in printed and "hidden" not in printed


def test_the_graph_of_an_all_reduce_takes_the_op_before_the_group():
    ir = popxl.Ir(replication=4)
    with ir.main_graph:
        own = popxl.variable(
            np.float32([[1], [3], [5], [9]]), replica_grouping=ir.replica_grouping(group_size=1)
        )
        named = addons.NamedTensors(own=own)
        graph, _ = strided.replicated_all_reduce_strided_graph(named, "mean", ir.replica_grouping(2, 2))
        assert_array_equal(*values(ir, *graph.bind(named).call()), [[3], [6], [3], [6]])
