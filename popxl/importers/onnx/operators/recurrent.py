"""RNN, GRU and LSTM. Each direction is one loop over time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from popxl import Tensor, ops
from popxl.importers.axes import moved
from popxl.importers.onnx.node import Node
from popxl.importers.onnx.operators import activations as rules
from popxl.importers.onnx.operators.indexing import in_range
from popxl.importers.onnx.registry import operator
from popxl.importers.onnx.values import along, filled, picked
from popxl.importers.recurrence import Stage, Tensors, Update, gate_inputs, run_cell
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
    """One direction's settings. Its updates take a stage's sums, the states, and the extras of `run_cell`."""

    activations: list[Activation]
    clip: float | None
    variant: int  # GRU's linear_before_reset, or LSTM's input_forget

    def gate(self, index: int, x: Tensor) -> Tensor:
        """An activation of a clipped sum."""
        return self.activations[index](x if self.clip is None else ops.clip(x, -self.clip, self.clip))

    def rnn(self, sums: Tensor, states: Tensors, extras: Tensors) -> Tensors:
        """The next hidden state."""
        return [self.gate(0, sums)]

    def gru(self, sums: Tensor, states: Tensors, extras: Tensors) -> Tensors:
        """The next hidden state, if the reset gate applies to the product."""
        update, reset, product = ops.split(sums, 3, 1)
        return self.gru_mix(extras[0] + self.gate(0, reset) * product, [self.gate(0, update), *states], [])

    def gru_gates(self, sums: Tensor, states: Tensors, extras: Tensors) -> Tensors:
        """Otherwise there are two stages. This one leaves the reset state, the update gate and the state."""
        update, reset = ops.split(sums, 2, 1)
        return [self.gate(0, reset) * states[0], self.gate(0, update), *states]

    def gru_mix(self, sums: Tensor, states: Tensors, extras: Tensors) -> Tensors:
        """The next hidden state."""
        update, hidden = states[-2:]
        return [(1 - update) * self.gate(1, sums) + update * hidden]

    def lstm(self, sums: Tensor, states: Tensors, extras: Tensors) -> Tensors:
        """The next hidden state and cell state. The extras are the peepholes, if there are any."""
        parts, memory = ops.split(sums, 4, 1), states[1]

        def gated(index: int, seen: Tensor) -> Tensor:
            return self.gate(0, parts[index] + extras[index] * seen if extras else parts[index])

        admit = gated(0, memory)
        memory = (1 - admit if self.variant else gated(2, memory)) * memory + admit * self.gate(1, parts[3])
        return [gated(1, memory) * self.activations[2](memory), memory]

    def stages(self, kind: str, inputs: Tensor, weight: Tensor) -> list[Stage]:
        """The cell of an operator."""
        if kind != "GRU" or self.variant:
            return [Stage(inputs, weight, getattr(self, kind.lower()))]
        sizes, updates = [2 * weight.shape[1], weight.shape[1]], (self.gru_gates, self.gru_mix)
        return list(map(Stage, ops.split(inputs, sizes, 2), ops.split(weight, sizes), updates))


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


def _masked(update: Update) -> Update:
    """A step beyond a sequence's length keeps its states. The mask is the first of the extras."""

    def masked(sums: Tensor, states: Tensors, extras: Tensors) -> Tensors:
        updated = update(sums, states, extras[1:])
        return [ops.where(extras[0], *pair) for pair in zip(updated, states[-len(updated) :], strict=True)]

    return masked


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
    kind, (directions, _, size) = node.proto.op_type, recurrent_weight.shape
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
        biases = [] if bias is None else ops.split(picked(bias, 0, index), 2)
        resets_product = kind == "GRU" and bool(cell.variant)
        inputs, sequences = gate_inputs(x, picked(input_weight, 0, index), biases, resets_product)
        stages = cell.stages(kind, inputs, picked(recurrent_weight, 0, index))
        if mask is not None:
            stages[-1], sequences = stages[-1]._replace(update=_masked(stages[-1].update)), [mask, *sequences]
        parameters = [] if peepholes is None else ops.split(picked(peepholes, 0, index), 3)
        states, is_reversed = [picked(t, 0, index) for t in initial], index == 1 or direction == "reverse"
        hidden, states = run_cell(stages, states, is_reversed, sequences, parameters)
        runs.append((hidden if mask is None else ops.where(mask, hidden, scalar(0, hidden)), states))
    outputs = ops.stack([hidden for hidden, _ in runs], 1)
    last = [ops.stack(states, layout) for states in zip(*(states for _, states in runs), strict=True)]
    return moved(outputs, 2, 0) if layout else outputs, *last
