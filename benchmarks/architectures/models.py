"""Small instances of real architectures. Each module takes one batch and returns its loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Importing these is slow, so it happens before anything is measured.
from transformers import (
    BertConfig,
    BertForMaskedLM,
    LlamaConfig,
    LlamaForCausalLM,
    MobileNetV2Config,
    MobileNetV2ForImageClassification,
    ResNetConfig,
    ResNetForImageClassification,
    ViTConfig,
    ViTForImageClassification,
    WhisperConfig,
)
from transformers.models.whisper.modeling_whisper import WhisperEncoder

Problem = tuple[nn.Module, tuple[Tensor, ...]]

_WORDS = 4096
_ENCODER: dict[str, Any] = {
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "intermediate_size": 1024,
    "hidden_dropout_prob": 0.0,  # so that the contestants' results can be compared
    "attention_probs_dropout_prob": 0.0,
}


class _WithLoss(nn.Module):
    def __init__(self, model: nn.Module, logits: Callable[..., Tensor] | None = None) -> None:
        super().__init__()
        self.model, self.logits = model, logits or (lambda model, *inputs: model(*inputs).logits)

    def forward(self, labels: Tensor, *inputs: Tensor) -> Tensor:
        logits = self.logits(self.model, *inputs)
        return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


def _llama() -> Problem:
    sizes: dict[str, Any] = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4}
    config = LlamaConfig(
        vocab_size=_WORDS, num_attention_heads=8, num_key_value_heads=4, use_cache=False, **sizes
    )
    return _WithLoss(LlamaForCausalLM(config)), tuple(torch.randint(_WORDS, (2, 4, 256)))


def _bert() -> Problem:
    mask = torch.arange(128) < torch.randint(96, 129, (8, 1))
    model = BertForMaskedLM(BertConfig(vocab_size=_WORDS, **_ENCODER))
    return _WithLoss(model), (*torch.randint(_WORDS, (2, 8, 128)), mask.long())


def _images(batch: int, size: int) -> tuple[Tensor, Tensor]:
    return torch.randint(10, (batch,)), torch.randn(batch, 3, size, size)


def _vit() -> Problem:
    config = ViTConfig(image_size=224, patch_size=16, num_labels=10, **_ENCODER)
    return _WithLoss(ViTForImageClassification(config)), _images(4, 224)


def _whisper() -> Problem:
    encoder = WhisperEncoder(WhisperConfig(d_model=384, encoder_layers=2, encoder_attention_heads=6))
    model = _WithLoss(nn.ModuleList([encoder, nn.Linear(384, 32)]), lambda m, x: m[1](m[0](x)[0]))
    return model, (torch.randint(32, (1, 1500)), torch.randn(1, 80, 3000))


def _resnet() -> Problem:
    config = ResNetConfig(
        embedding_size=32, hidden_sizes=[32, 64, 128, 256], depths=[2] * 4, layer_type="basic", num_labels=10
    )
    return _WithLoss(ResNetForImageClassification(config)), _images(16, 96)


def _mobilenet() -> Problem:
    config = MobileNetV2Config(tf_padding=False, classifier_dropout_prob=0.0, num_labels=10)
    config.initializer_range = 0.2  # with smaller weights, batch norm makes the first gradients enormous
    model = MobileNetV2ForImageClassification(config)
    model.classifier.reset_parameters()
    return _WithLoss(model), _images(8, 96)


def _lstm() -> Problem:
    layers = [nn.Embedding(1024, 128), nn.LSTM(128, 256, 2, batch_first=True), nn.Linear(256, 1024)]
    model = _WithLoss(nn.ModuleList(layers), lambda m, words: m[2](m[1](m[0](words))[0]))
    return model, (torch.randint(16, (16, 64)), torch.randint(1024, (16, 64)))


def _pass_messages(layers: nn.ModuleList, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    for message, update in zip(layers[:-1:2], layers[1::2], strict=True):
        messages = message(torch.cat([x.index_select(0, sources), x.index_select(0, targets)], 1)).relu()
        x = update(x + torch.zeros_like(x).index_add(0, targets, messages) / 8).relu()
    return layers[-1](x)


def _graph() -> Problem:
    nodes, layers = 4096, [nn.Linear(inputs, 64) for inputs in (128, 64) * 3]
    model = _WithLoss(nn.ModuleList([*layers, nn.Linear(64, 10)]), _pass_messages)
    return model, (torch.randint(3, (nodes,)), torch.randn(nodes, 64), *torch.randint(nodes, (2, 8 * nodes)))


_MODELS = {f.__name__[1:]: f for f in (_llama, _bert, _vit, _whisper, _resnet, _mobilenet, _lstm, _graph)}


def create(name: str, dtype: torch.dtype) -> Problem:
    """The module and its batch, which are the same in every process."""
    torch.manual_seed(0)
    module, batch = _MODELS[name]()
    return module.to(dtype).train(), tuple(t.to(dtype) if t.is_floating_point() else t for t in batch)
