import copy

import numpy as np
import pytest
import torch
from torch import nn

import popxl
from popxl import ops
from tests.building import kinds, store
from tests.importers.torch.oracle import assert_same, check, run


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU(True), nn.MaxPool2d(2)
        )
        self.head = nn.Sequential(
            nn.Flatten(), nn.Linear(12, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 4)
        )
        self.unused = nn.Linear(2, 2)
        self.head[1].bias.requires_grad = False

    def forward(self, images, labels):
        return nn.functional.cross_entropy(self.head(self.features(images)), labels)


def state(module):
    return {name: t.numpy() for name, t in module.state_dict().items()}


@pytest.mark.parametrize("automatic", [False, True])
def test_training_on_two_ipus_follows_pytorch_and_the_weights_go_back(automatic):
    module, images, labels = Classifier(), torch.randn(4, 8, 1, 6, 6), torch.randint(4, (4, 8))
    images[:, :, :, :4] = 0  # a flat background, so that pooling windows hold ties
    reference, before = copy.deepcopy(module), state(copy.deepcopy(module))
    model = popxl.from_torch(module, (images[0], labels[0]), ipus=None if automatic else {"head": 1})
    assert_same(state(module), before, tolerance=0)
    if automatic:
        popxl.transforms.auto_shard(model.graph, 2)
    assert {op.ipu for op in model.graph.ops} == {0, 1}

    trainable = model.trainable()
    info = popxl.transforms.autodiff(model.graph, [model.outputs["output"]], list(trainable.values()))
    with model.ir.main_graph, popxl.in_sequence():
        streams = popxl.h2d_stream(images.shape[1:], popxl.float32), popxl.h2d_stream((8,), popxl.int32)
        site = model.call_with_info(*map(ops.host_load, streams))
        backward = ops.call_with_info(info.graph, 1.0, inputs_dict=info.inputs_dict(site))
        for weight, gradient in info.fwd_parent_ins_to_grad_parent_outs(site, backward).items():
            with popxl.ipu(gradient.ipu):
                ops.scaled_add_(weight, gradient, b=-0.1)
        with popxl.ipu(1):
            sink = store(site.outputs[0])

    with popxl.Session(model.ir, "ipu_model") as session:
        for batch in zip(images, labels, strict=True):
            reference.zero_grad()
            loss = reference(*batch)
            loss.backward()
            for t in reference.parameters():
                t.data -= 0 if t.grad is None else 0.1 * t.grad
            assert session.run(dict(zip(streams, batch, strict=True)))[sink] == pytest.approx(
                loss.item(), 1e-4
            )
        model.copy_weights_to_module(session)
        assert_same(state(module), state(reference))
        assert module.head[2].num_batches_tracked == 4

        nn.init.zeros_(module.head[4].weight), nn.init.zeros_(module.head[4].bias)
        model.copy_weights_from_module(session)
        assert session.run(dict(zip(streams, batch, strict=True)))[sink] == pytest.approx(np.log(4))


class Noisy(nn.Module):
    def forward(self, x):
        return {
            "first": nn.functional.dropout(x, 0.25),
            "second": nn.functional.dropout(x, 0.25),
            "channels": nn.functional.dropout1d(x, 0.25),
            "attention": nn.functional.scaled_dot_product_attention(x[..., :1], x[..., :1], x, dropout_p=0.5),
            "normal": torch.randn_like(x) * 2 + 1,
            "classes": torch.multinomial(x[0, :, :2] * torch.tensor([1, 3]), 200, replacement=True),
            "uniform": torch.rand(x.shape),
            "integers": torch.randint(2, 5, x.shape),
        }


def test_draws_differ_between_ops_runs_and_replicas_and_the_gradient_has_the_same_mask():
    ir = popxl.Ir(replication=2)
    x = torch.ones(20, 20, 10)
    model = popxl.from_torch(Noisy(), x, ir=ir)
    info = popxl.transforms.autodiff(model.graph, [model.outputs["first"]], [model.inputs["x"]])
    with ir.main_graph:  # with no sequence, the seed's update must still not disturb the gradient
        site = model.call_with_info(x)
        (gradient,) = ops.call(info.graph, x, inputs_dict=info.inputs_dict(site))
        streams = dict(
            zip(["gradient", *model.output_names], map(store, [gradient, *site.outputs]), strict=False)
        )
    with popxl.Session(ir) as session:
        one, two = (
            {name: outputs[s] for name, s in streams.items()} for outputs in (session.run(), session.run())
        )

    np.testing.assert_array_equal(one["gradient"], one["first"])
    for other in (one["second"][0], one["first"][1], two["first"][0]):
        assert np.mean(one["first"][0] == other) == pytest.approx(0.25**2 + 0.75**2, abs=0.04)
    for name in ("first", "channels"):
        np.testing.assert_allclose(np.unique(one[name]), [0, 4 / 3], rtol=1e-6)
        assert np.mean(one[name] == 0) == pytest.approx(0.25, abs=0.06)
    assert np.ptp(one["channels"], axis=-1).max() == 0
    moments = {
        "attention": (1, 20**-0.5),
        "normal": (1, 2),
        "classes": (0.75, 0.433),
        "uniform": (0.5, 12**-0.5),
        "integers": (3, 0.816),
    }
    for name, expected in moments.items():
        assert (one[name].mean(), one[name].std()) == pytest.approx(expected, rel=0.1)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([1.0, 2]))
        self.register_buffer("scale", torch.tensor([3.0, 4]))

    def forward(self, x):
        y = self.weight * self.scale.clone() * x
        with torch.no_grad():
            self.scale += y
        return y


def test_the_gradient_sees_a_buffer_as_it_was_before_its_update():
    assert check(Averaging(), torch.randn(2)).updated == ("scale",)


def test_buffers_and_inputs_follow_the_graph_to_another_ipu(ordered_ir):
    model = popxl.from_torch(Averaging(), torch.ones(2))
    popxl.editing.set_ipu(model.graph.ops, 1)
    model(ops.identity(popxl.constant([1.0, 1])))
    assert model.ipus == {"weight": 1, "scale": 1}
    assert [(op.kind, op.ipu) for op in ordered_ir.main_graph.ops][-1] == ("copy_var_update_", 1)
    assert "ipu_copy" in kinds(ordered_ir.main_graph)


def test_a_call_from_another_graph_updates_the_buffers_that_it_is_given(ordered_ir):
    model = popxl.from_torch(Averaging(), torch.ones(2))

    def step(weight, scale: popxl.TensorByRef):
        model(np.ones(2), weights={"weight": weight, "scale": scale})

    weights = model.variables()
    ops.repeat(ordered_ir.create_graph(step, *weights.values()), 2, *weights.values())
    assert run(weights)["scale"].tolist() == [3 * 2 * 2, 4 * 3 * 3]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-2), (torch.float64, 1e-11)])
def test_other_float_types(dtype, tolerance):
    module = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Mish(), nn.BatchNorm1d(6), nn.Softmax(1))
    check(module.to(dtype), torch.randn(8, 4, dtype=dtype), tolerance=tolerance)
