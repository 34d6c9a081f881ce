"""RNN, GRU and LSTM layers. Each direction of each layer is one loop over time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from popxl import ops
from popxl.importers.axes import moved, reshaped
from popxl.importers.recurrence import Stage, Update, gate_inputs, run_cell
from popxl.importers.torch.converters.registry import Call, as_tensor, converts
from popxl.tensor import Tensor

State = Sequence[Tensor]


def _lstm(sums: Tensor, state: State, extras: State) -> State:
    input_gate, forget_gate, candidate, output_gate = ops.split(sums, 4, -1)
    memory = ops.sigmoid(forget_gate) * state[1] + ops.sigmoid(input_gate) * ops.tanh(candidate)
    return ops.sigmoid(output_gate) * ops.tanh(memory), memory


def _gru(sums: Tensor, state: State, extras: State) -> State:
    reset_gate, update_gate, from_hidden = ops.split(sums, 3, -1)
    candidate = ops.tanh(extras[0] + ops.sigmoid(reset_gate) * from_hidden)
    return (candidate + ops.sigmoid(update_gate) * (state[0] - candidate),)


_CELLS: dict[str, Update] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda sums, state, extras: (ops.tanh(sums),),
    "rnn_relu": lambda sums, state, extras: (ops.relu(sums),),
}


def _unstacked(t: Tensor) -> list[Tensor]:
    return [reshaped(part, t.shape[1:]) for part in ops.split(t, t.shape[0])]


def _run_direction(
    update: Update, sequence: Tensor, state: State, weights: Sequence[Tensor], biased: bool, backwards: bool
) -> tuple[Tensor, State]:
    """One direction of one layer. One matmul projects the inputs of all steps."""
    input_weight, hidden_weight, *rest = weights
    biases, projections = rest[: 2 * biased], rest[2 * biased :]
    inputs, extras = gate_inputs(sequence, input_weight, biases, resets_product=update is _gru)
    stages = [Stage(inputs, hidden_weight, update)]
    for weight in projections:
        nothing = ops.init((*inputs.shape[:2], weight.shape[0]), inputs.dtype)
        stages.append(Stage(nothing, weight, lambda sums, state, extras: (sums, *state[1:])))
    return run_cell(stages, state, backwards, extras)


@converts("popxl::recurrent")
def _layers(
    c: Call,
    cell: str,
    t: Tensor,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Any]:
    initial = [initial] if isinstance(initial, Tensor) else initial
    states: list[State] = list(zip(*(_unstacked(as_tensor(each, c.dtype)) for each in initial), strict=True))
    sequence, weights = (
        moved(as_tensor(t, c.dtype), int(batch_first), 0),
        [as_tensor(w, c.dtype) for w in weights],
    )
    directions = 1 + bidirectional
    count = len(weights) // len(states)
    for layer in range(layers):
        if layer and training and dropout:
            sequence = ops.dropout(sequence, c.seed(), dropout)
        outputs = []
        for direction in range(directions):
            at = layer * directions + direction
            own = weights[at * count : (at + 1) * count]
            output, states[at] = _run_direction(
                _CELLS[cell], sequence, states[at], own, biased, backwards=direction == 1
            )
            outputs.append(output)
        sequence = ops.concat(outputs, -1) if bidirectional else outputs[0]
    return [moved(sequence, 0, int(batch_first)), *map(ops.stack, zip(*states, strict=True))]


for _cell in _CELLS:
    converts(f"{_cell}.input")(lambda c, *arguments, cell=_cell: _layers(c, cell, *arguments))
