"""Programs as plain data, which the generator makes and both the model and the builder read."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

REMOTE_ENTRIES = 2

# The step `positions` numbers its elements in row-major order, modulo this. The engine counts them in no memory.
PERIOD = 7

# The steps `likely` and `outstanding` are 1 where a softmax or a layer norm exceeds this, and otherwise 0, which
# keeps every value whole.
THRESHOLD = 0.1875


def small_integers(seed, shape):
    """The data of constants, variables and streams."""
    return np.random.default_rng(seed).integers(-3, 5, shape)


class Value(NamedTuple):
    name: str
    shape: tuple

    def __repr__(self):
        return self.name


class Site(NamedTuple):
    """One use of a graph. `modified` lists the arguments that only this site passes by reference."""

    graph: "Graph"
    arguments: tuple
    modified: tuple = ()

    def __repr__(self):
        marked = (f"&{value}" if value in self.modified else value.name for value in self.arguments)
        return f"{self.graph.name}({', '.join(marked)})"


class Step(NamedTuple):
    op: str
    operands: tuple
    attributes: dict
    results: tuple

    def __str__(self):
        attributes = (f"{name}={' '.join(repr(value).split())}" for name, value in self.attributes.items())
        assigned = f"{_declared(self.results)} = " if self.results else ""
        return f"{assigned}{self.op}({', '.join([*map(repr, self.operands), *attributes])})"


@dataclass(eq=False)
class Graph:
    name: str
    inputs: list  # for the main graph, the variables
    by_ref: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    cost: int = 0  # the most steps that one execution runs
    communicates: bool = False

    def __str__(self):
        header = f"graph {self.name}({_declared(self.inputs)}), by reference {self.by_ref}:"
        return "\n    ".join([header, *map(str, self.steps), f"return {self.outputs}"])


@dataclass
class Program:
    """Streams and remote buffers go by shape: all the steps that move one shape share one."""

    dtype: str
    replicas: int
    in_sequence: bool
    graphs: list = field(default_factory=list)  # each after those that it runs

    @property
    def main(self):
        return self.graphs[-1]

    def shapes_of(self, op):
        """The shapes that the steps of one kind of transfer move."""
        steps = (step for graph in self.graphs for step in graph.steps if step.op.startswith(op))
        return sorted({(step.results or step.operands)[0].shape for step in steps})

    def __str__(self):
        header = f"{self.dtype}, {self.replicas} replicas, in_sequence={self.in_sequence}"
        return "\n".join([header, *map(str, self.graphs)])


def _declared(values):
    return ", ".join(f"{value.name}{list(value.shape)}" for value in values)
