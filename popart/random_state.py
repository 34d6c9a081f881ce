"""The seeds of a session's random ops and of its stochastic rounding, and how a saved model keeps them."""

from __future__ import annotations

import json
import time
from typing import NamedTuple

import onnx

import popxl
from popxl.compiler import Numerics
from popxl.errors import CoreError
from popxl.random_seed import two_uint32_to_uint64, uint64_to_two_uint32
from popxl_addons.trainer import Step

_KEY = "__random_state"  # in the model's metadata
_STRIDE = 0x9E3779B97F4A7C15  # odd and large, so that the runs from nearby seeds never meet


def _after(seed: int, runs: int) -> int:
    return (seed + runs * _STRIDE) % 2**64


class RandomState(NamedTuple):
    """The two uint64 seeds of the next run."""

    rounding: int
    ops: int


class Seeds:
    """Gives each run seeds of its own, so that one number is enough to resume from.

    The count of runs is that of `popxl.Session.rounding_state`, which goes back when the weights do.

    Attributes:
        rounds: Whether the session has stochastic rounding.
        are_used: Whether anything in it is random.
    """

    def __init__(self, step: Step, from_clock: bool) -> None:
        self._variable, self._ir = step.seed, step.ir
        numerics = Numerics.of(step.ir.options)
        self.rounds = numerics.stochastic_rounding
        self.are_used = self.rounds or step.seed is not None
        ops = numerics.seed if step.seed is None else time.time_ns() if from_clock else 0
        self._gap = ops - numerics.seed

    def get(self, session: popxl.Session) -> RandomState:
        """The state that a session has reached."""
        rounding = _after(*session.rounding_state)
        return RandomState(rounding, (rounding + self._gap) % 2**64)

    def set(self, session: popxl.Session, state: RandomState) -> None:
        """Go on from a state."""
        session.rounding_state, self._gap = (state.rounding, 0), state.ops - state.rounding

    def merged(self, session: popxl.Session) -> int:
        """One seed for both. They differ only until a seed is set or asked for."""
        state = self.get(session)
        # Instances must round alike, and their clocks differ.
        is_shared = self.rounds and self._ir.options.enableDistributedReplicatedGraphs
        seed = state.rounding if is_shared or self._variable is None else state.ops
        self.set(session, RandomState(seed, seed))
        return seed

    def send(self, session: popxl.Session) -> None:
        """Call this before each run."""
        self.set(session, state := self.get(session))
        if self._variable is not None:
            seeds = popxl.create_seeds(state.ops, replicas=self._ir.replication_factor)
            session.write_variable_data(self._variable, seeds)


def read_state(model: onnx.ModelProto) -> RandomState | None:
    """The state in a model, if it has one: a seed and a count of runs for rounding, and words for the ops."""
    text = next((entry.value for entry in model.metadata_props if entry.key == _KEY), None)
    if text is None:
        return None
    try:
        stored = json.loads(text)
        (seed, runs), words = stored["rounding"], list(stored["seeds"])
        if all(type(n) is int for n in (seed, runs, *words)):
            rounding = _after(seed, runs)
            return RandomState(rounding, two_uint32_to_uint64(*words[:2]) if words else rounding)
    except (ValueError, TypeError, KeyError):
        pass
    raise CoreError(f"the model's metadata {_KEY!r} is not a random state: {text[:100]!r}")


def write_state(model: onnx.ModelProto, state: RandomState | None) -> None:
    """Replace the state in a model. None removes it."""
    entries = {entry.key: entry.value for entry in model.metadata_props if entry.key != _KEY}
    if state is not None:
        entries[_KEY] = json.dumps(
            {"rounding": [state.rounding, 0], "seeds": uint64_to_two_uint32(state.ops)}
        )
    onnx.helper.set_model_props(model, entries)
