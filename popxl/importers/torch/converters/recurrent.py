"""RNN, GRU and LSTM layers. Each direction of each layer is one loop over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from popxl import ops
from popxl.importers.axes import moved, reshaped
from popxl.importers.recurrence import run_cell
from popxl.importers.torch.converters.layers import linear
from popxl.importers.torch.converters.registry import Call, as_tensor, converts
from popxl.tensor import Tensor

# A cell makes the next state, whose first item is the output, from the two projections and the previous state.
State = Sequence[Tensor]
Cell = Callable[[Tensor, Tensor, State], State]


def _lstm_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    input_gate, forget_gate, candidate, output_gate = ops.split(from_input + from_hidden, 4, -1)
    memory = ops.sigmoid(forget_gate) * state[1] + ops.sigmoid(input_gate) * ops.tanh(candidate)
    return ops.sigmoid(output_gate) * ops.tanh(memory), memory


def _gru_cell(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    x, h = ops.split(from_input, 3, -1), ops.split(from_hidden, 3, -1)
    reset_gate, update_gate = ops.sigmoid(x[0] + h[0]), ops.sigmoid(x[1] + h[1])
    candidate = ops.tanh(x[2] + reset_gate * h[2])
    return (candidate + update_gate * (state[0] - candidate),)


def _unstacked(t: Tensor) -> list[Tensor]:
    return [reshaped(part, t.shape[1:]) for part in ops.split(t, t.shape[0])]


def _run_direction(
    cell: Cell, sequence: Tensor, state: State, weights: Sequence[Tensor], biased: bool, backwards: bool
) -> tuple[Tensor, State]:
    """One direction of one layer. One matmul projects the inputs of all steps."""
    input_weight, hidden_weight, *rest = weights
    input_bias = rest.pop(0) if biased else None

    def step(rows: list[Tensor], state: list[Tensor], weights: list[Tensor]) -> State:
        from_hidden = linear(state[0], weights[0], weights[1] if biased else None)
        output, *others = cell(rows[0], from_hidden, state)
        for projection in weights[1 + biased :]:
            output = linear(output, projection, None)
        return [output, *others]

    from_input = linear(sequence, input_weight, input_bias)
    return run_cell(step, [from_input], list(state), [hidden_weight, *rest], backwards)


_CELLS: dict[str, Cell] = {
    "lstm": _lstm_cell,
    "gru": _gru_cell,
    "rnn_tanh": lambda x, h, _: (ops.tanh(x + h),),
    "rnn_relu": lambda x, h, _: (ops.relu(x + h),),
}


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
