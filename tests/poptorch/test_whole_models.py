"""Whole training runs against eager PyTorch, which stop and resume exactly."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import poptorch

STEPS = 4


class Training:
    """A model with AdamW and a decaying learning rate."""

    def __init__(self, module, optimizer_class):
        self.module = module
        self.optimizer = optimizer_class(module.parameters(), lr=0.01, eps=1e-4)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 0.7**step)
        self.parts = module, self.optimizer, self.scheduler

    def eagerly(self, batches, count):
        for batch in batches:
            self.optimizer.zero_grad()
            for micro_batch in zip(*(t.chunk(count) for t in batch), strict=True):
                (self.module(*micro_batch) / count).backward()
            self.optimizer.step()
            self.scheduler.step()

    def run(self, executor, batches):
        for batch in batches:
            executor(*batch)
            self.scheduler.step()
            executor.setOptimizer(self.optimizer)


def check_training(module, options, batches):
    eager = Training(copy.deepcopy(module), torch.optim.AdamW)
    whole, resumed = (Training(copy.deepcopy(module), poptorch.optim.AdamW) for _ in range(2))
    eager.eagerly(batches, options.Training.gradient_accumulation * options.replication_factor)

    executor, saved = poptorch.trainingModel(whole.module, options, whole.optimizer), io.BytesIO()
    whole.run(executor, batches[:2])
    torch.save([part.state_dict() for part in whole.parts], saved)
    whole.run(executor, batches[2:])
    assert_close(whole.module.state_dict(), eager.module.state_dict(), rtol=1e-4, atol=2e-5)
    assert not any(map(torch.equal, whole.module.parameters(), module.parameters()))

    for part, state in zip(resumed.parts, torch.load(io.BytesIO(saved.getvalue())), strict=True):
        part.load_state_dict(state)
    resumed.run(poptorch.trainingModel(resumed.module, options, resumed.optimizer), batches[2:])
    assert_close(resumed.module.state_dict(), whole.module.state_dict(), rtol=0, atol=0)
    return executor


def test_bert_with_tied_embeddings_in_a_pipeline_on_two_replicas():
    transformers = pytest.importorskip("transformers")

    class Bert(transformers.BertForMaskedLM):
        def forward(self, ids, mask, labels):
            return super().forward(input_ids=ids, attention_mask=mask, labels=labels).loss

    torch.manual_seed(0)
    sizes = {"vocab_size": 23, "hidden_size": 8, "intermediate_size": 12, "max_position_embeddings": 6}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    module = Bert(
        transformers.BertConfig(num_hidden_layers=3, num_attention_heads=2, **sizes, **dropout)
    ).train()
    assert module.cls.predictions.decoder.weight is module.bert.embeddings.word_embeddings.weight
    poptorch.BeginBlock(module.bert.embeddings, ipu_id=0)
    for index, layer in enumerate(module.bert.encoder.layer):
        poptorch.BeginBlock(layer, ipu_id=index + 1)
        layer.attention.self.key.bias = None  # its gradient would be only rounding
        layer.intermediate.register_forward_hook(
            lambda _, __, result: poptorch.recomputationCheckpoint(result)
        )
    poptorch.BeginBlock(module.cls, ipu_id=0)

    options = poptorch.Options().useIpuModel(True).replicationFactor(2)
    options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    options.Training.gradientAccumulation(9)
    shape = (STEPS, 18, 6)
    masks = (torch.arange(6) < torch.randint(3, 7, (STEPS, 18, 1))).long()
    batches = list(zip(torch.randint(23, shape), masks, torch.randint(23, shape), strict=True))
    profile = check_training(module, options, batches).profile()

    assert (len(profile.ipus), profile.replicas) == (4, 2)
    assert any("encoder/layer/2/intermediate/dense" in share.name for share in profile.by_scope)
    assert any("modeling_bert.py:" in share.name for share in profile.by_line)


def test_cnn_with_batch_norm():
    class Cnn(nn.Sequential):
        def forward(self, x, labels):
            return nn.functional.cross_entropy(super().forward(x), labels)

    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    options = poptorch.Options().useIpuModel(True)
    options.Training.gradientAccumulation(2)
    batches = [(torch.randn(8, 2, 6, 6), torch.randint(3, (8,))) for _ in range(STEPS)]
    check_training(Cnn(*layers, nn.Linear(16, 3)), options, batches)
