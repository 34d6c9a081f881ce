"""Trains a small GPT, pipelined over 4 IPUs on each of 2 replicas, then stops it and resumes it.

The model predicts the next character of the language reference that ships with Python. Each IPU holds one
transformer block. A step sends 16 micro-batches forward through IPUs 0 to 3 and their gradients back, averages
those over the replicas, and applies AdamW.

The script trains twice: once straight through, and once with a stop half way, after which a new program carries on
from the checkpoint. The two end with the same bits, because the checkpoint holds all that changes: the weights, the
optimiser's state, the dropout seed, the step count that sets the learning rate, and the data loader's generator.

    python examples/pipelined_gpt.py [--steps N]
"""

import argparse
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import popxl
import popxl_addons as addons
from popxl import Tensor, ops
from popxl_addons import NamedTensors
from popxl_addons.layers import Dropout, Embedding, LayerNorm, Linear
from popxl_addons.optimizers import AdamW, clip_global_norm, reduce_over_replicas

IPUS, REPLICAS, MICRO_BATCHES = 4, 2, 16
LAST = IPUS - 1
VOCABULARY = 128  # ASCII
TEXT = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore"), np.uint8)


@dataclass(frozen=True)
class Config:
    """The model's size and the training's settings. A micro-batch is one sequence."""

    width: int = 64
    heads: int = 4
    length: int = 32
    dropout: float = 0.05
    learning_rate: float = 3e-3
    warm_up_steps: int = 10


class Block(addons.Module):
    """Causal self-attention, then a feed-forward network."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads, self.dropout = config.heads, Dropout(config.dropout)
        self.norm1, self.qkv, self.mix = LayerNorm(), Linear(3 * config.width), Linear(config.width)
        self.norm2, self.up, self.down = LayerNorm(), Linear(4 * config.width), Linear(config.width)

    def build(self, x: Tensor, seed: Tensor) -> Tensor:
        """`x` has a row for each position."""
        length, width = x.shape
        qkv = self.qkv(self.norm1(x)).reshape((length, 3 * self.heads, -1)).transpose((1, 0, 2))
        q, k, v = ops.split(qkv, 3)
        future = np.triu(np.full((length, length), -np.inf, np.float32), 1)
        attention = ops.softmax(q @ k.transpose((0, 2, 1)) * (width / self.heads) ** -0.5 + future, -1)
        x = x + self.mix((attention @ v).transpose((1, 0, 2)).reshape(x.shape))
        return x + self.dropout(self.down(ops.gelu(self.up(self.norm2(x)))), seed)


class First(addons.Module):
    """The part on the first IPU: the embeddings and a block."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.characters = Embedding(popxl.float32, VOCABULARY, config.width)
        self.positions = Embedding(popxl.float32, config.length, config.width)
        self.block = Block(config)

    def build(self, text: Tensor, seed: Tensor) -> Tensor:
        """From characters to features."""
        return self.block(self.characters(text) + self.positions(ops.arange(len(text))), seed)


class Last(addons.Module):
    """The part on the last IPU: a block, the prediction and its loss."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.block, self.norm, self.head = Block(config), LayerNorm(), Linear(VOCABULARY)

    def build(self, x: Tensor, seed: Tensor, targets: Tensor) -> Tensor:
        """From features to the mean cross-entropy."""
        return addons.cross_entropy(self.head(self.norm(self.block(x, seed))), targets)


class Part:
    """One IPU's graphs, with its weights and the running mean of their gradients."""

    def __init__(self, ipu: int, module: addons.Module, *specs: popxl.TensorSpec) -> None:
        with popxl.ipu(ipu):
            factories, forward = module.create_graph(*specs)
            sums, backward = addons.autodiff_with_accumulation(
                forward, forward.args.tensors, grads_required=forward.graph.inputs[:1] if ipu else []
            )
            # A micro-batch's gradient comes back several pipeline steps later, so keep only its input.
            if ipu != LAST:
                backward = addons.recompute_graph(backward)
            self.weights, accumulators = factories.init(f"ipu{ipu}"), sums.init_zero()
        self.gradients, self.info = accumulators.accum, backward.grad_graph_info
        self.forward, self.backward = forward.bind(self.weights), backward.bind(accumulators)


def add_pipeline(
    parts: list[Part], inputs: addons.InputStreams, losses: popxl.DeviceToHostStream, seed: Tensor
) -> None:
    """Stages 0 to 3 run forward on IPUs 0 to 3. Stage 3 turns round, and stages 4 to 6 run back to IPU 0."""
    with addons.pipelined_execution(MICRO_BATCHES) as pipeline:
        with pipeline.stage(0):
            x = ops.host_load(inputs.text)
            seed += 1
        sites = []
        for ipu, part in enumerate(parts[:LAST]):
            with pipeline.stage(ipu), popxl.ipu(ipu):
                own_seed, seed = ops.split_random_seed(seed)
                sites.append(part.forward.call_with_info(x, own_seed))
                x, seed = sites[ipu].outputs[0].copy_to_ipu(ipu + 1), seed.copy_to_ipu(ipu + 1)
        with pipeline.stage(LAST), popxl.ipu(LAST):
            part = parts[LAST]
            site = part.forward.call_with_info(x, seed, ops.host_load(inputs.targets))
            ops.host_store(losses, site.outputs[0])
            (dx,) = part.backward.call(1.0, args=part.info.inputs_dict(site))
            dx = dx.copy_to_ipu(LAST - 1)
        for ipu in reversed(range(LAST)):
            with pipeline.stage(2 * LAST - ipu), popxl.ipu(ipu):
                saved = pipeline.stash_and_restore_activations(sites[ipu], parts[ipu].info)
                results = parts[ipu].backward.call(dx, args=saved)
                if ipu:
                    dx = results[0].copy_to_ipu(ipu - 1)


def build(config: Config) -> tuple[addons.TaskSession, AdamW]:
    """A session whose every run is one step of training, and its optimiser."""
    np.random.seed(0)  # the layers draw their first weights from NumPy's global generator
    ir = popxl.Ir(replication=REPLICAS)
    ir.num_host_transfers = MICRO_BATCHES
    with ir.main_graph, popxl.in_sequence():
        text = popxl.TensorSpec((config.length,), popxl.int32)
        features = popxl.TensorSpec((config.length, config.width), popxl.float32)
        inputs = addons.InputStreams(text=text, targets=text)
        outputs = addons.OutputStreams(losses=((), popxl.float32))
        seed_variable, seed = addons.seed_variable(0)
        parts = [
            Part(0, First(config), text, seed.spec),
            *(Part(ipu, Block(config), features, seed.spec) for ipu in range(1, LAST)),
            Part(LAST, Last(config), features, seed.spec, text),
        ]
        add_pipeline(parts, inputs, outputs.losses, seed)
        model = NamedTensors.pack(range(IPUS), [part.weights for part in parts])
        optimizer = AdamW(model, hooks=[reduce_over_replicas("mean"), clip_global_norm(1.0)])
        optimizer.step(NamedTensors.pack(range(IPUS), [part.gradients for part in parts]))
    state = NamedTensors(model=model, optimizer=optimizer.state, seed=seed_variable)
    return addons.TaskSession(inputs, outputs, state, ir=ir, device_desc="ipu_model"), optimizer


class Passages:
    """Random passages of the text. With `save` and `resume`, it can be part of a checkpoint."""

    def __init__(self, length: int) -> None:
        self.length, self.random = length, np.random.default_rng(0)

    def take(self) -> tuple[np.ndarray, np.ndarray]:
        """A passage for each micro-batch and replica, and the same passages one character later."""
        starts = self.random.integers(len(TEXT) - self.length, size=(MICRO_BATCHES, REPLICAS, 1))
        passages = TEXT[starts + np.arange(self.length + 1)].astype(np.int32)
        return passages[..., :-1], passages[..., 1:]

    def save(self, filename: str) -> None:
        """Write where the generator has got to."""
        Path(filename).write_text(json.dumps(self.random.bit_generator.state))

    def resume(self, filename: str) -> None:
        """Carry on from there."""
        self.random.bit_generator.state = json.loads(Path(filename).read_text())


def train(config: Config, last_step: int, checkpoint: Path) -> tuple[list[float], dict[str, np.ndarray]]:
    """Train up to `last_step`, from the checkpoint if there is one, and save. Returns the losses and the state."""
    session, optimizer = build(config)
    session.dataloader = Passages(config.length)
    if addons.has_checkpoint(checkpoint):
        session.load_checkpoint(checkpoint, report_missing="error")
    losses = []
    with session:
        for step in range(session.session_state["steps"], last_step):
            optimizer.set(session, lr=config.learning_rate * min(1, (step + 1) / config.warm_up_steps))
            outputs = session.run(dict(zip(session.inputs, session.dataloader.take(), strict=True)))
            losses.append(float(outputs[session.outputs.losses].mean()))
        session.save_checkpoint(checkpoint)
    return losses, session.get_named_tensors_data().to_dict()


def main(config: Config, steps: int) -> None:
    """Compare an interrupted run with one that is not."""
    with tempfile.TemporaryDirectory() as directory:
        losses, wanted = train(config, steps, Path(directory, "straight"))
        print(f"in {steps} steps, the loss falls from {losses[0]:.3f} to {losses[-1]:.3f} nats per character")
        train(config, steps // 2, Path(directory, "interrupted"))
        later_losses, found = train(config, steps, Path(directory, "interrupted"))
    same = sum(found[key].tobytes() == wanted[key].tobytes() for key in wanted)
    print(f"resumed for the last {len(later_losses)} steps, it ends at {later_losses[-1]:.3f}")
    print(f"{same} of {len(wanted)} variables are bit-identical")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200, help="how long to train")
    main(Config(), max(parser.parse_args().steps, 1))
