"""RNN, GRU and LSTM. Each direction's cell is one graph, which a long sequence runs in a loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from popxl import Tensor, ops
from popxl.importers.axes import moved
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators import activations as rules
from popxl.importers.onnx.operators.control_flow import LONGEST_UNROLLED
from popxl.importers.onnx.operators.indexing import in_range
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import along, filled, picked
from popxl.importers.recurrence import run_cell
from popxl.ops.composite import scalar

Direction = Literal["forward", "reverse", "bidirectional"]
Activation = Callable[[Tensor], Tensor]

# Each activation, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "affine": (lambda node, x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "elu": (rules.elu, (1.0,)),
    "hardsigmoid": (rules.hard_sigmoid, (0.2, 0.5)),
    "leakyrelu": (rules.leaky_relu, (0.01,)),
    "relu": (lambda node, x: ops.relu(x), ()),
    "scaledtanh": (lambda node, x, alpha, beta: ops.tanh(x * beta) * alpha, (1.0, 1.0)),
    "sigmoid": (lambda node, x: ops.sigmoid(x), ()),
    "softplus": (lambda node, x: ops.softplus(x), ()),
    "softsign": (lambda node, x: rules.softsign(x), ()),
    "tanh": (lambda node, x: ops.tanh(x), ()),
    "thresholdedrelu": (rules.thresholded_relu, (1.0,)),
}
_DEFAULTS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


class Cell(NamedTuple):
    """One direction's settings. Its methods take the input's share of the gates, the states and the weights."""

    activations: list[Activation]
    clip: float | None
    variant: int  # GRU's linear_before_reset, or LSTM's input_forget

    def gate(self, index: int, x: Tensor) -> Tensor:
        """An activation of a clipped sum."""
        return self.activations[index](x if self.clip is None else ops.clip(x, -self.clip, self.clip))

    def rnn(self, x: Tensor, states: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        """The next hidden state."""
        return [self.gate(0, x + states[0] @ weights[0].T + weights[1])]

    def gru(self, x: Tensor, states: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        """The next hidden state."""
        (hidden,), size = states, states[0].shape[1]
        (x_gates, x_new), (r_gates, r_new), (b_gates, b_new) = (
            ops.split(t, [2 * size, size], axis) for t, axis in ((x, 1), (weights[0], 0), (weights[1], 0))
        )
        update, reset = ops.split(self.gate(0, x_gates + hidden @ r_gates.T + b_gates), 2, 1)
        recurrent = reset * (hidden @ r_new.T + b_new) if self.variant else (reset * hidden) @ r_new.T + b_new
        return [(1 - update) * self.gate(1, x_new + recurrent) + update * hidden]

    def lstm(self, x: Tensor, states: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        """The next hidden state and cell state."""
        hidden, memory = states
        sums = ops.split(x + hidden @ weights[0].T + weights[1], 4, 1)
        peepholes = ops.split(weights[2], 3) if len(weights) > 2 else None

        def gated(index: int, seen: Tensor) -> Tensor:
            return self.gate(0, sums[index] if peepholes is None else sums[index] + peepholes[index] * seen)

        admit = gated(0, memory)
        memory = (1 - admit if self.variant else gated(2, memory)) * memory + admit * self.gate(1, sums[3])
        return [gated(1, memory) * self.activations[2](memory), memory]


def _activations(
    node: Node, names: Sequence[str], alphas: Iterable[float], betas: Iterable[float]
) -> list[Activation]:
    """Each activation takes the next alpha and the next beta only if it needs them."""
    found: list[Activation] = []
    sources = {"alpha": iter(alphas), "beta": iter(betas)}
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"the activation {name!r} is not supported")
        function, defaults = _ACTIVATIONS[name.lower()]
        options = {key: next(sources[key], default) for key, default in zip(sources, defaults, strict=False)}
        found.append(functools.partial(function, node, **options))
    return found


def _run_direction(
    step: Callable[..., list[Tensor]],
    inputs: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    mask: Tensor | None,
    is_reversed: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Every step's hidden state, and the last states. A step beyond a sequence's length keeps its states."""

    def cell(rows: list[Tensor], states: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        updated = step(rows[0], states, weights)
        if mask is None:
            return updated
        return [ops.where(rows[1], *pair) for pair in zip(updated, states, strict=True)]

    sequences, is_short = [inputs] if mask is None else [inputs, mask], inputs.shape[0] <= LONGEST_UNROLLED
    outputs, states = run_cell(cell, sequences, states, weights, is_reversed, is_unrolled=is_short)
    return outputs if mask is None else ops.where(mask, outputs, scalar(0, outputs)), states


@operator("RNN", "GRU", "LSTM", in_float32=True)
def _recurrent(
    node: Node,
    x: Tensor,
    input_weight: Tensor,
    recurrent_weight: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_hidden: Tensor | None = None,
    initial_memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    kind, (directions, width, size) = node.proto.op_type, recurrent_weight.shape
    if directions != 1 + (direction == "bidirectional") or hidden_size not in (0, size):
        raise ValueError(
            f"a recurrent weight of the shape {recurrent_weight.shape} does not suit its attributes"
        )
    each = len(_DEFAULTS[kind])
    names = activations or _DEFAULTS[kind] * directions
    listed = _activations(node, names, activation_alpha, activation_beta)
    x, mask = moved(x, layout, 0), None
    if lengths is not None:
        ends = along(in_range(node, lengths, x.shape[0] + 1, what="a length"), 1, 3)
        mask = ops.less(along(ops.arange(x.shape[0]), 0, 3), ends)
        x = ops.where(mask, x, scalar(0, x))  # padding may hold anything, and a NaN would reach the gradients
    initial = [
        filled((directions, x.shape[1], size), 0, x) if t is None else moved(t, layout, 0)
        for t in (initial_hidden, initial_memory)[: 2 if kind == "LSTM" else 1]
    ]
    runs = []
    for index in range(directions):
        cell = Cell(listed[index * each : (index + 1) * each], clip, input_forget or linear_before_reset)
        biases = filled((2 * width,), 0, x) if bias is None else picked(bias, 0, index)
        input_bias, recurrent_bias = ops.split(biases, 2)
        weights = [picked(recurrent_weight, 0, index), recurrent_bias]
        weights += [] if peepholes is None else [picked(peepholes, 0, index)]
        inputs = x @ picked(input_weight, 0, index).T + input_bias
        states = [picked(t, 0, index) for t in initial]
        is_reversed = index == 1 or direction == "reverse"
        runs.append(_run_direction(getattr(cell, kind.lower()), inputs, states, weights, mask, is_reversed))
    outputs = ops.stack([hidden for hidden, _ in runs], 1)
    last = [ops.stack(states, layout) for states in zip(*(states for _, states in runs), strict=True)]
    return moved(outputs, 2, 0) if layout else outputs, *last
