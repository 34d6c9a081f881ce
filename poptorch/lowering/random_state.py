"""Random numbers that follow from a seed and a count of calls, so that the host always knows their state."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

import numpy as np
import torch

import popxl
from poptorch.errors import Error
from poptorch.options import Options
from popxl import editing, ops
from popxl.compiler import Numerics
from popxl.tensor import Variable
from popxl_addons.trainer import Location, Locations, MicroBatch

_KEY, _DRAWS = "<random key>", "<random draws>"


def _first_seed(options: Options, ir: popxl.Ir) -> int:
    if options.exists("random_seed"):
        return int(options.random_seed % 2**64)
    is_shared = ir.options.enableDistributedReplicatedGraphs  # PyTorch starts each process from another seed
    return Numerics.of(ir.options).seed or (0 if is_shared else torch.initial_seed())


class RandomState:
    """Gives a micro-batch its seed from a key and a counter. The importer's own ops make the replicas differ.

    The session's `rounding_state` holds the seed and the count of calls, which goes back when the weights do.
    """

    def __init__(self, batch: MicroBatch, options: Options) -> None:
        ir, readers = batch.graph.ir, editing.in_order(batch.seed.consumers)
        ir.options.stochasticRoundingSeed = seed = _first_seed(options, ir)
        self._variables: dict[str, Variable] = {}
        if not readers:
            return
        with ir.main_graph:
            self._variables[_KEY] = popxl.variable(popxl.create_seeds(seed), popxl.uint32, "random_key")
            self._variables[_DRAWS] = popxl.variable(0, popxl.uint32, "random_draws")
        earliest = min(readers, key=lambda op: op.stage or 0)
        with batch.graph, editing.inserting(before=readers[0]), editing.unchecked_placement():
            own = {name: popxl.graph_input(v.shape, v.dtype, v.name) for name, v in self._variables.items()}
            with popxl.ipu(earliest.ipu), editing.tagging(editing.STAGE_TAG, earliest.stage):
                editing.replace_uses(batch.seed, ops.create_random_seed(own[_KEY], own[_DRAWS]), readers)
                batch.updates[_DRAWS] = own[_DRAWS] + 1
        batch.weights |= own
        batch.variables |= self._variables
        batch.frozen = {*batch.frozen, *own}

    def on_chip(self, locations: Locations) -> Locations:
        """The same locations, which leave the key and the counter where they are."""
        return dataclasses.replace(locations, overrides=dict.fromkeys(self._variables, Location()))

    def restore(self, session: popxl.Session, state: Any) -> None:
        """Go on from a seed and a count of calls."""
        try:
            seed, calls = (operator.index(number) % 2**64 for number in state)
        except (TypeError, ValueError):
            raise Error(f"rng_state must be a list of two ints, as reading it gives, not {state!r}") from None
        values = {
            _KEY: popxl.create_seeds(seed),
            _DRAWS: np.uint32(calls * session.ir.num_host_transfers % 2**32),
        }
        session.write_variables_data({variable: values[name] for name, variable in self._variables.items()})
        session.rounding_state = seed, calls
