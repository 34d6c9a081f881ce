"""A bfloat16 module stays bfloat16: it imports, runs, trains and saves."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import popxl
import popxl_addons as addons
from popxl import ops
from tests.building import store
from tests.importers.torch.oracle import Net, check, run

IDS = torch.tensor([[5, 9, 2, 7, 1], [3, 8, 4, 6, 10]])
ROUNDING = 2**-8  # the largest relative error of one rounding to bfloat16


def llama():
    config = transformers.LlamaConfig(
        vocab_size=11,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def test_layers_have_pytorchs_values_gradients_and_statistics():
    module = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.GELU(), nn.AvgPool2d(2), nn.Flatten()),
        *(nn.Linear(16, 6), nn.LayerNorm(6), nn.Mish(), nn.Softmax(1)),
    )
    model = check(module.bfloat16(), torch.randn(8, 2, 6, 6).bfloat16(), tolerance=8 * ROUNDING)
    assert {t.dtype for t in model.trainable().values()} == {popxl.bfloat16}


def test_a_cast_rounds_as_pytorch_does():
    module = Net(lambda self, x: (y := (x * self.w).to(torch.bfloat16), y.float() - x * self.w))
    check(module, torch.randn(50, 3), tolerance=1e-6)


def test_autocast_multiplies_in_bfloat16():
    def forward(self, x):
        with torch.autocast("cpu"):
            return self.layer(x)

    model = check(Net(forward, layer=nn.Linear(3, 4)), torch.randn(5, 3), tolerance=4 * ROUNDING)
    assert [op.outputs[0].dtype for op in model.graph.ops if op.is_a(ops.matmul)] == [popxl.bfloat16]


def test_an_array_or_a_spec_may_be_the_example(ir):
    x = np.array([1.5, -3e38, 2**-100], popxl.bfloat16.as_numpy())
    for example in (x, popxl.TensorSpec((3,), popxl.bfloat16)):
        found = run({"y": popxl.from_torch(nn.ReLU(), example)(x)})["y"]
        assert (found.dtype, found.tolist()) == (x.dtype, [1.5, 0, 2**-100])


def test_uniform_numbers_stay_below_one(ir):
    x = torch.zeros(4000, dtype=torch.bfloat16)
    found = run({"y": popxl.from_torch(Net(lambda _, x: torch.rand_like(x)), x)(x)})["y"]
    assert (found.dtype.name, found.max()) == ("bfloat16", 1 - ROUNDING)
    assert found.astype(float).mean() == pytest.approx(0.5, abs=0.03)


def test_llama_has_pytorchs_logits_and_gradients():
    model = check(llama(), IDS, labels=IDS, tolerance=8 * ROUNDING)
    assert {op.outputs[0].dtype for op in model.graph.ops if op.name_scopes[-1:] == ("up_proj",)} == {
        popxl.bfloat16
    }


def test_llama_trains_as_in_pytorch_and_survives_save_pretrained(tmp_path):
    module = llama()
    reference = copy.deepcopy(module)
    model = popxl.from_torch(module, IDS, {"labels": IDS})
    loss, variables = model.outputs["loss"], model.variables()
    info = popxl.transforms.autodiff(model.graph, [loss], list(model.trainable(loss).values()))
    with model.ir.main_graph, popxl.in_sequence():
        forward = model.call_with_info(IDS, labels=IDS)
        backward = ops.call_with_info(info.graph, 1.0, inputs_dict=info.inputs_dict(forward))
        for weight, gradient in info.fwd_parent_ins_to_grad_parent_outs(forward, backward).items():
            ops.scaled_add_(weight, gradient, b=-0.125)
        sink = store(forward.outputs[0])

    optimizer, expected = torch.optim.SGD(reference.parameters(), 0.125), []
    for _ in range(8):
        optimizer.zero_grad()
        step = reference(IDS, labels=IDS).loss
        step.backward()
        optimizer.step()
        expected.append(step.item())

    with popxl.Session(model.ir) as session:
        losses = [session.run()[sink] for _ in expected]
        np.testing.assert_allclose(losses, expected, rtol=0.03)
        assert losses[-1] < losses[0] / 2

        model.copy_weights_to_module(session)
        module.save_pretrained(tmp_path)
        trained = {name: session.get_tensor_data(t).copy() for name, t in variables.items()}
        session.run()
        assert addons.load_weights(session, variables, tmp_path).ok
        for name, t in variables.items():
            assert session.get_tensor_data(t).tobytes() == trained[name].tobytes(), name

    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto")
    for name, t in saved.named_parameters():
        assert (t.dtype, t.tolist()) == (torch.bfloat16, trained[name].tolist()), name
