"""The generator's supply of operands, as many as possible of them views of one another."""

import math

import numpy as np

from tests.property.programs import Graph, Step, Value


class ValueMaker:
    """Finds values of one graph, and appends the steps that make those it lacks."""

    def __init__(self, rng, sizes, names):
        self.rng, self.sizes, self.names = rng, sizes, names
        self.graph = Graph("", [])
        self.values = []
        self.max_elements = max(3000, max(sizes) ** 2)

    def new_values(self, shapes):
        values = [Value(next(self.names), tuple(shape)) for shape in shapes]
        self.values += values
        return values

    def emit(self, op, operands, *shapes, **attributes):
        """Append a step with results of these shapes, and return the first."""
        results = self.new_values(shapes)
        self.graph.steps.append(Step(op, tuple(operands), attributes, tuple(results)))
        self.graph.cost += 1
        return results[0] if results else None

    # Choosing operands

    def shape(self):
        rank = self.rng.choice([0, 1, 1, 2, 2, 2, 2, 2, 3])
        shape = tuple(self.rng.choices(self.sizes, k=rank))
        return shape if math.prod(shape) <= self.max_elements else shape[1:]

    def pick(self, accepts=lambda shape: True):
        """A value whose shape is accepted, or None. Inputs and recent values are likelier."""
        for pool in (self.rng.choice([self.values, self.values[-3:], self.graph.inputs]), self.values):
            if fitting := [value for value in pool if accepts(value.shape)]:
                return self.rng.choice(fitting)
        return None

    def any_value(self):
        return self.pick() or self.source(self.shape())

    def shaped(self, shape):
        """A value of this shape, where possible one that aliases an existing value."""
        size = math.prod(shape)
        if self.rng.random() < 0.08:
            return self.source(shape)
        if self.rng.random() < 0.7 and (same := self.pick(lambda other: other == shape)):
            return same
        larger = self.pick(lambda other: math.prod(other) >= max(size, 1))
        if larger is None:
            return self.source(shape)
        if len(larger.shape) == len(shape) and all(np.greater_equal(larger.shape, shape)):
            return self.sliced(larger, shape, "slice_")
        flat = self.emit("reshape_", [larger], (math.prod(larger.shape),))
        return (
            self.emit("reshape_", [self.sliced(flat, (size,), "slice_")], shape)
            if size
            else self.source(shape)
        )

    def broadcastable(self, shape):
        if self.rng.random() < 0.7:
            return self.shaped(shape)
        trailing = shape[self.rng.randint(0, len(shape)) :]
        return self.shaped(tuple(self.rng.choice([1, size]) for size in trailing))

    def source(self, shape):
        op = self.rng.choice(["constant", "host_load", "host_load", "init", "positions"])
        if op == "constant":
            return self.emit(op, [], shape, seed=self.rng.randrange(4))
        return self.emit(op, [], shape)

    # Views and their copying forms

    def view(self):
        suffix = "_" if self.rng.random() < 0.75 else ""
        x = self.any_value()
        kind = self.rng.choice(["reshape", "transpose", "slice", "concat"]) if x.shape else "reshape"
        return getattr(self, kind)(x, kind + suffix)

    def reshape(self, x, op):
        size = math.prod(x.shape)
        if not size:
            return x
        first = self.rng.choice([divisor for divisor in range(1, size + 1) if size % divisor == 0])
        return self.emit(op, [x], self.rng.choice([(size,), x.shape[::-1], (first, size // first)]))

    def transpose(self, x, op):
        order = list(range(len(x.shape)))[::-1]
        if len(order) > 2:
            self.rng.shuffle(order)
        result = self.emit(op, [x], [x.shape[axis] for axis in order], permutation=tuple(order))
        return self.reshape(result, "reshape_") if self.rng.random() < 0.3 else result

    def slice(self, x, op):
        least = 0 if self.rng.random() < 0.05 else 1
        lengths = [self.rng.choice([size, self.rng.randint(min(least, size), size)]) for size in x.shape]
        return self.sliced(x, lengths, op)

    def sliced(self, x, lengths, op):
        if not x.shape:
            return x
        return self.emit(op, [x], lengths, slices=tuple(map(self.positions, x.shape, lengths)))

    def positions(self, size, length):
        """A slice that takes `length` of `size` positions."""
        if not length:
            return slice(0, 0, 1)
        step = self.rng.choice([step for step in (1, 1, 2, 3) if (length - 1) * step < size])
        first = self.rng.randrange(size - (length - 1) * step)
        last = first + (length - 1) * step
        if self.rng.random() < 0.25:
            return slice(last, first - 1 if first else None, -step)
        return slice(first, last + 1, step)

    def concat(self, x, op):
        axis = self.rng.randrange(len(x.shape))

        def with_length(length):
            return (*x.shape[:axis], length, *x.shape[axis + 1 :])

        lengths = self.rng.choices([x.shape[axis], 1, 2], k=self.rng.randint(1, 2))
        shape = with_length(x.shape[axis] + sum(lengths))
        if math.prod(shape) > self.max_elements:
            return x
        parts = [x, *(self.shaped(with_length(length)) for length in lengths)]
        self.rng.shuffle(parts)
        return self.emit(op, parts, shape, axis=axis)
