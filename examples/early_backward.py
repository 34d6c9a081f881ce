"""Cuts the peak memory of a recurrent language model by differentiating its output layer early.

Each step turns a small hidden state into logits over a large vocabulary. An ordinary backward pass keeps the logits
of every step until the end. Here each step's head is differentiated at once, so only the gradient of its hidden
state is kept. One last pass then runs back through the recurrence from all of those.

    python examples/early_backward.py
"""

from functools import partial

import numpy as np

import popxl
import popxl_addons as addons
from popxl import ops


@addons.function
def cell(x: popxl.Tensor, hidden: popxl.Tensor, weight: popxl.Tensor) -> popxl.Tensor:
    """The next hidden state. As a graph of its own, its code is on the chip only once."""
    return ops.tanh(x + hidden @ weight)


@addons.function
def head_loss(hidden: popxl.Tensor, weight: popxl.Tensor, labels: popxl.Tensor) -> popxl.Tensor:
    """The cross-entropy of one step."""
    return ops.cross_entropy(hidden @ weight, labels)


class LanguageModel(addons.Module):
    """Returns the mean loss of predicting each next token, and then the gradient of each variable."""

    def __init__(self, vocabulary: int, width: int, early: bool) -> None:
        super().__init__()
        self.shapes = {
            "embedding": (vocabulary, width),
            "head": (width, vocabulary),
            "recurrent": (width, width),
        }
        self.early = early

    def build(self, tokens: popxl.Tensor) -> list[popxl.Tensor]:
        """`tokens` has the shape (steps + 1, batch)."""
        rng, steps = np.random.default_rng(0), tokens.shape[0] - 1
        weights = [
            self.add_variable_input(name, partial(rng.normal, 0, 0.1, shape))
            for name, shape in self.shapes.items()
        ]
        embedding, head, recurrent = weights
        backprop, losses = addons.Backprop(weights), []
        inputs = ops.gather(embedding, tokens[:-1])
        hidden = ops.init(inputs.shape[1:], popxl.float32)
        for step in range(steps):
            hidden = cell(inputs[step], hidden, recurrent)
            losses.append(head_loss(hidden, head, tokens[step + 1]) / steps)
            if self.early:
                backprop.early_backward(losses[-1], until=hidden)
        gradients = backprop.backward(() if self.early else losses)
        return [ops.sum(ops.stack(losses)), *gradients]


def program(
    tokens: np.ndarray, vocabulary: int, width: int, early: bool
) -> tuple[popxl.Ir, addons.NamedTensors, list[popxl.DeviceToHostStream]]:
    """The Ir, its variables, and the streams of the loss and the gradients."""
    ir = popxl.Ir()
    with ir.main_graph:
        batch = popxl.constant(tokens, popxl.int32)
        factories, graph = LanguageModel(vocabulary, width, early).create_graph(batch)
        variables = factories.init()
        return ir, variables, [addons.host_store(t) for t in graph.bind(variables).call(batch)]


def main() -> None:
    """Estimate the peak memory of both ways."""
    vocabulary = 16384
    tokens = np.random.default_rng(0).integers(0, vocabulary, (33, 128))
    for name, early in (("at the end", False), ("early", True)):
        (ipu,) = popxl.estimate(program(tokens, vocabulary, 64, early)[0]).ipus
        print(f"backward {name}: an estimated peak of {ipu.peak_bytes / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
