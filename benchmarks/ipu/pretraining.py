"""Graphcore's published BERT pre-training runs on a Bow Pod16, written for PopTorch."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import poptorch

VOCABULARY = 30522
POSITIONS = 512
HEAD_WIDTH = 64
DROPOUT = 0.1


class Run(NamedTuple):
    """A model, its settings, and the sequences a second that were published for them."""

    name: str
    width: int
    layers_per_ipu: tuple[int, ...]
    proportions: tuple[float, ...]
    micro_batch: int
    accumulation: int
    head_parts: int
    published: float
    sequence: int = 128
    masked: int = 20
    replicas: int = 4

    @property
    def sequences(self) -> int:
        """How many sequences one step trains on."""
        return self.micro_batch * self.accumulation * self.replicas


RUNS = (
    Run("BERT Base", 768, (0, 4, 4, 4), (0.25, 0.25, 0.25, 0.25), 32, 512, 1, 15_911),
    Run("BERT Large", 1024, (3, 7, 7, 7), (0.15, 0.25, 0.25, 0.25), 8, 1752, 2, 4_790),
)


class Embeddings(nn.Module):
    """Words, positions and segments, and the mask that every layer adds to its scores."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.words, self.positions, self.segments = (
            nn.Embedding(n, width) for n in (VOCABULARY, POSITIONS, 2)
        )
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(DROPOUT)

    def forward(self, ids: Tensor, segments: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens and the mask."""
        x = self.words(ids) + self.segments(segments) + self.positions(torch.arange(ids.shape[1]))
        return self.dropout(self.norm(x)), (1 - attended[:, None, None].to(x.dtype)) * -10000


class Layer(nn.Module):
    """Attention with one product for query, key and value, and a feed-forward block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.activation, self.dropout = nn.GELU(), nn.Dropout(DROPOUT)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """The output, which is a checkpoint."""
        q, k, v = (t.unflatten(2, (-1, HEAD_WIDTH)).transpose(1, 2) for t in self.qkv(x).chunk(3, dim=2))
        scores = q @ k.transpose(2, 3) * HEAD_WIDTH**-0.5 + mask
        mixed = (scores.softmax(dim=3) @ v).transpose(1, 2).reshape(x.shape)
        x = self.first_norm(x + self.dropout(self.mix(mixed)))
        x = self.second_norm(x + self.dropout(self.down(self.activation(self.up(x)))))
        return poptorch.recomputationCheckpoint(x)


class Head(nn.Module):
    """The losses of the masked words, whose weights are the embeddings', and of the next sentence."""

    def __init__(self, width: int, parts: int) -> None:
        super().__init__()
        self.transform = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))
        self.follows = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))
        self.bias, self.parts = nn.Parameter(torch.zeros(VOCABULARY)), parts

    def forward(self, x: Tensor, words: Tensor, positions: Tensor, labels: Tensor, follows: Tensor) -> Tensor:
        """The sum of both losses."""
        masked = self.transform(functional.one_hot(positions, x.shape[1]).to(x.dtype) @ x)
        mode = poptorch.MatMulSerializationMode.OutputChannels
        scores = poptorch.serializedMatMul(masked, words.t(), mode, self.parts) + self.bias
        of_words = functional.cross_entropy(scores.flatten(0, 1), labels.flatten(), ignore_index=0)
        of_sentences = functional.cross_entropy(self.follows(x[:, 0]), follows)
        return poptorch.identity_loss(of_words.float() + of_sentences.float(), reduction="none")


class Bert(nn.Module):
    """The embeddings and the head are on IPU 0."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        ipus = [ipu for ipu, layers in enumerate(run.layers_per_ipu) for _ in range(layers)]
        self.embeddings = poptorch.BeginBlock(Embeddings(run.width), ipu_id=0)
        self.layers = nn.ModuleList(poptorch.BeginBlock(Layer(run.width), ipu_id=ipu) for ipu in ipus)
        self.head = poptorch.BeginBlock(Head(run.width, run.head_parts), ipu_id=0)

    def forward(self, ids: Tensor, segments: Tensor, attended: Tensor, *targets: Tensor) -> Tensor:
        """The loss."""
        x, mask = self.embeddings(ids, segments, attended)
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x, self.embeddings.words.weight, *targets)


def options_of(run: Run) -> poptorch.Options:
    """A replicated pipeline in float16, whose optimiser state is off the chip and sharded."""
    options = poptorch.Options().useOfflineIpuTarget().replicationFactor(run.replicas)
    options.outputMode(poptorch.OutputMode.Sum).Training.gradientAccumulation(run.accumulation)
    options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    options.setAvailableMemoryProportion({f"IPU{ipu}": p for ipu, p in enumerate(run.proportions)})
    options.Precision.enableStochasticRounding(True).setPartialsType(torch.float16)
    away = poptorch.TensorLocationSettings().useOnChipStorage(False).useReplicatedTensorSharding(True)
    options.TensorLocations.setOptimizerLocation(away)
    return options


def compiled(run: Run) -> poptorch.PoplarExecutor:
    """One training step, with no weight allocated."""
    with torch.device("meta"):
        model = Bert(run).half().train()
    optimizer = poptorch.optim.LAMB(
        model.parameters(),
        lr=0.006,
        weight_decay=0.01,
        loss_scaling=64,
        accum_type=torch.float16,
        first_order_momentum_accum_type=torch.float32,
        second_order_momentum_accum_type=torch.float32,
    )
    executor = poptorch.trainingModel(model, options_of(run), optimizer)
    shapes = [(run.sequence,)] * 3 + [(run.masked,)] * 2 + [()]
    executor.compile(*(torch.zeros(run.sequences, *shape, dtype=torch.int64) for shape in shapes))
    return executor
