"""Whole models, with their outputs and the gradient of every parameter."""

import pytest
import torch
import transformers
from torch import nn

import popxl
from popxl import ops
from popxl.compiler import compile
from popxl_addons import trainer
from popxl_addons.optimizers import SGD
from tests.building import kinds
from tests.importers.torch.oracle import assert_same, check

IDS = torch.tensor([[5, 9, 2, 7, 1], [3, 8, 0, 0, 0]])
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def test_transformer_with_masks():
    module = nn.Transformer(8, 2, 1, 1, 16, dropout=0, activation="gelu", batch_first=True)
    model = check(
        module,
        torch.randn(2, 5, 8),
        torch.randn(2, 3, 8),
        src_key_padding_mask=IDS == 0,
        tgt_mask=module.generate_square_subsequent_mask(3),
        ipus={"decoder": 1},
    )
    assert list(model.inputs) == ["src", "tgt", "tgt_mask", "src_key_padding_mask"]
    assert {"softmax", "layer_norm", "geluerf"} <= set(kinds(model.graph))
    assert not {"exp", "erf", "rsqrt"} & set(kinds(model.graph))


def test_a_convolutional_network_reaches_the_engines_kernels():
    module = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1))
    model = check(module.eval(), torch.randn(2, 2, 6, 6))
    listing = str(compile(model.ir, popxl.CompilationOptions(backend=popxl.backends.CpuBackend())))
    assert all(f"\n  {kernel} in " in listing for kernel in ("conv", "max_pool", "average_pool"))


def test_bert_with_a_loss_and_tied_weights_on_two_ipus():
    module = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=11, **SIZES)).eval()
    model = check(module, input_ids=IDS, attention_mask=(IDS > 0).long(), labels=IDS, ipus={module.cls: 1})
    assert model.output_names == ("loss", "logits")
    assert "bert.embeddings.word_embeddings.weight" in model.weights
    assert "cls.predictions.decoder.weight" not in model.weights
    assert popxl.estimate(model.ir).cycles > 0


def test_gpt2_leaves_out_its_cache():
    config = transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2, n_positions=8)
    module = transformers.GPT2LMHeadModel(config).eval()
    with pytest.warns(UserWarning, match="DynamicCache that GPT2LMHeadModel returns"):
        model = check(module, IDS, labels=IDS)
    with model.ir.main_graph:
        result = model(IDS, labels=IDS)
    assert result.logits.shape == (2, 5, 11) and result["loss"].shape == () and result.past_key_values is None


def test_vit_with_one_output():
    config = transformers.ViTConfig(image_size=8, patch_size=4, **SIZES)
    model = check(transformers.ViTForImageClassification(config).eval(), torch.randn(2, 3, 8, 8))
    with model.ir.main_graph:
        assert model(pixel_values=torch.randn(2, 3, 8, 8)).logits.producer.kind == "call"
    assert "slice" not in kinds(model.ir.main_graph)


def test_mixtral_sends_each_token_to_its_experts():
    config = transformers.MixtralConfig(
        vocab_size=11,
        num_key_value_heads=1,
        num_local_experts=4,
        use_cache=False,
        initializer_range=0.5,
        **SIZES,
    )
    check(transformers.MixtralForCausalLM(config).eval(), IDS, labels=IDS, tolerance=1e-4)


def test_the_trainer_pipelines_a_llama_with_tied_weights_by_its_stages():
    sizes = SIZES | {"num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=11, tie_word_embeddings=True, use_cache=False, **sizes)
    module, batches = transformers.LlamaForCausalLM(config), torch.randint(11, (2, 6, 2, 5))
    ipus = {"model.layers.1": 1, "lm_head": 2}
    model = popxl.from_torch(module, {"input_ids": IDS, "labels": IDS}, ipus=ipus)
    assert {(op.stage, op.ipu) for op in model.graph.ops if op.is_a(ops.matmul)} == {(0, 0), (1, 1), (2, 2)}

    plan = trainer.StepPlan(loss="loss", optimizer=lambda w: SGD(w, lr=0.5), accumulation=6, pipelined=True)
    optimizer = torch.optim.SGD(module.parameters(), 0.5)
    with trainer.StepSession(trainer.Step(model, plan)) as session:
        for ids in batches:
            session(input_ids=ids, labels=ids)
            optimizer.zero_grad()
            module(ids.flatten(0, 1), labels=ids.flatten(0, 1)).loss.backward()
            optimizer.step()
        found = session.weights()
    expected = {name: t.numpy(force=True) for name, t in module.named_parameters()}
    assert_same({name: found[name] for name in expected}, expected, tolerance=1e-4)
