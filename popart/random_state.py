"""The random state that a session with stochastic rounding keeps in a saved model, so that it resumes exactly."""

from __future__ import annotations

import json
from typing import NamedTuple

import numpy as np
import onnx

import popxl
from popxl.errors import CoreError
from popxl.tensor import Variable

_KEY = "__random_state"  # in the model's metadata


class RandomState(NamedTuple):
    """Where a session's random numbers go on from.

    Attributes:
        rounding: As `popxl.Session.rounding_state`.
        seeds: The two words of each replica's seed for random ops, end to end. Empty if there is no such op.
    """

    rounding: tuple[int, int]
    seeds: list[int]

    @staticmethod
    def of(session: popxl.Session, seed: Variable | None) -> RandomState:
        """The state that a session has reached."""
        words = [] if seed is None else session.get_tensor_data(seed).ravel().tolist()
        return RandomState(session.rounding_state, words)

    def send(self, session: popxl.Session, seed: Variable | None) -> None:
        """Go on from this state. Seeds that were for another number of replicas are left out."""
        session.rounding_state = self.rounding
        if seed is not None and len(self.seeds) == 2 * session.ir.replication_factor:
            session.write_variable_data(seed, np.array(self.seeds, np.uint32).reshape(-1, 2).squeeze())


def read_state(model: onnx.ModelProto) -> RandomState | None:
    """The state in a model, if it has one."""
    text = next((entry.value for entry in model.metadata_props if entry.key == _KEY), None)
    if text is None:
        return None
    try:
        stored = json.loads(text)
        (seed, runs), seeds = stored["rounding"], list(stored["seeds"])
        if all(type(n) is int for n in (seed, runs, *seeds)) and all(0 <= word < 2**32 for word in seeds):
            return RandomState((seed, runs), seeds)
    except (ValueError, TypeError, KeyError):
        pass
    raise CoreError(f"the model's metadata {_KEY!r} is not a random state: {text[:100]!r}")


def write_state(model: onnx.ModelProto, state: RandomState | None) -> None:
    """Replace the state in a model. None removes it."""
    entries = {entry.key: entry.value for entry in model.metadata_props if entry.key != _KEY}
    onnx.helper.set_model_props(model, entries | ({_KEY: json.dumps(state._asdict())} if state else {}))
