"""What a program means: its steps run one at a time in plain NumPy. Nothing here comes from popxl.

A tensor is an array of addresses in one heap, which has a row per replica, so any view is a true alias.
"""

import math
from collections import Counter

import numpy as np

from tests.property.formulas import FORMULAS, REDUCTIONS, SUMS, VIEWS, Inexact
from tests.property.programs import PERIOD, REMOTE_ENTRIES, small_integers

# Below these, sums of whole numbers are exact in any order, so results can be compared bit for bit.
EXACT_BELOW = {"bfloat16": 2**8, "float16": 2**11}
EXACT_BELOW |= dict.fromkeys(("float32", "int32", "float64", "int64"), 2**24)


class Model:
    """Holds the variables and remote buffers between runs. `seen` names the hard cases that have occurred."""

    def __init__(self, program):
        self.program = program
        self.heap = np.zeros((program.replicas, 0))
        self.used = 0
        self.constants = set()
        self.active = np.ones(program.replicas, bool)  # the replicas that took every enclosing branch
        self.variables = {
            value: self.allocate(np.zeros(self.per_replica(value.shape))) for value in program.main.inputs
        }
        self.remote = {
            shape: np.zeros(self.per_replica((REMOTE_ENTRIES, *shape)))
            for shape in program.shapes_of("remote")
        }
        self.seen = set()

    def run(self, inputs, transfers):
        """Run once. Streams are arrays of (transfer, replica, *shape), by shape. Returns the outputs."""
        self.inputs, self.outputs, self.transfers = inputs, {}, transfers
        self.slots = Counter()
        self.run_graph(self.program.main, self.variables.values(), depth=0)
        return self.outputs

    def note(self, case, happened=True):
        if happened and self.active.any():
            self.seen.add(case)

    # Memory

    def per_replica(self, shape):
        return (self.program.replicas, *shape)

    def allocate(self, data):
        shape = np.shape(data)[1:]
        addresses = np.arange(self.used, self.used + math.prod(shape)).reshape(shape)
        self.used += addresses.size
        if self.used > self.heap.shape[1]:
            self.heap = np.pad(self.heap, [(0, 0), (0, self.used)])
        self.store(addresses, data)
        return addresses

    def load(self, tensor):
        return self.heap[:, tensor.ravel()].reshape(self.per_replica(tensor.shape))

    def store(self, tensor, data):
        self.check_exact(data)
        rows = np.reshape(data, (self.program.replicas, tensor.size))
        self.heap[np.ix_(self.active, tensor.ravel())] = rows[self.active]

    def check_exact(self, data):
        if np.abs(data)[self.active].max(initial=0) * 3 >= EXACT_BELOW[self.program.dtype]:
            raise Inexact

    def copy(self, tensor):
        return self.allocate(self.load(tensor))

    def write(self, target, data):
        """Overwrite a tensor and return it. One that holds a constant or repeats an element stays as it is."""
        addresses = set(target.ravel().tolist())
        repeats, constant = len(addresses) < target.size, not addresses.isdisjoint(self.constants)
        self.note("write to a view that repeats an element", repeats)
        self.note("write to a constant", constant)
        if repeats or constant:
            return self.allocate(data)
        self.note("write through a view that strides cannot express", not _is_strided(target))
        self.note("write to an empty view", not target.size)
        self.store(target, data)
        return target

    # Steps

    def run_graph(self, graph, inputs, depth):
        self.note("nested graphs", depth > 1)
        tensors = dict(zip(graph.inputs, inputs, strict=True))
        for step in graph.steps:
            operands = [tensors[value] for value in step.operands]
            if step.op in ("call", "repeat", "if_positive"):
                results = getattr(self, step.op)(tensors, depth, *operands, **step.attributes)
            else:
                results = [self.run_step(step, operands)][: len(step.results)]
            tensors.update(zip(step.results, results, strict=True))
            assert [result.shape for result in results] == [value.shape for value in step.results], step
        outputs = [tensors[value] for value in graph.outputs]
        self.note("output that aliases an input", any(_overlap(a, b) for a in outputs for b in inputs))
        return [self.copy(output) for output in outputs]

    def run_step(self, step, operands):
        name, in_place = step.op.removesuffix("_"), step.op.endswith("_")
        shape = (step.results or step.operands)[0].shape
        self.note(step.op)
        self.note("empty tensor", 0 in shape)
        if name in VIEWS:
            view = np.asarray(VIEWS[name](shape, *operands, **step.attributes))
            return view if in_place else self.copy(view)
        values = [self.load(operand) for operand in operands]
        if name in FORMULAS:
            data = self.compute(name, values, step.attributes)
        else:
            data = getattr(self, name)(shape, *values, **step.attributes)
        if in_place:
            shifted = (x for x in operands[1:] if not np.array_equal(x, operands[0]))
            self.note("write that overlaps its source", any(_overlap(operands[0], x) for x in shifted))
            return self.write(operands[0], data)
        result = self.allocate(data) if step.results else None
        if name == "constant":
            self.constants.update(result.ravel().tolist())
        return result

    def compute(self, name, values, attributes):
        def apply(arrays):
            return np.array([FORMULAS[name](*own, **attributes) for own in zip(*arrays, strict=True)])

        if name in SUMS:
            self.check_exact(apply([np.abs(value) for value in values]))
        with np.errstate(over="ignore"):
            return apply(values)

    def constant(self, shape, seed):
        return np.broadcast_to(small_integers(seed, shape), self.per_replica(shape))

    def init(self, shape):
        return np.zeros(self.per_replica(shape))

    def positions(self, shape):
        return self.init(shape) + np.arange(math.prod(shape)).reshape(shape) % PERIOD

    # Transfers and collectives

    def next_slots(self, direction, shape):
        for replica in np.flatnonzero(self.active):
            yield self.slots[direction, shape, replica], replica
            self.slots[direction, shape, replica] += 1

    def host_load(self, shape):
        data = self.init(shape)
        for slot, replica in self.next_slots("load", shape):
            data[replica] = self.inputs[shape][slot, replica]
        return data

    def host_store(self, shape, data):
        stream = self.outputs.setdefault(shape, np.zeros((self.transfers, *self.per_replica(shape))))
        for slot, replica in self.next_slots("store", shape):
            stream[slot, replica] = data[replica]

    def entries(self, entry, operands):
        """The place of each replica's entry in a remote buffer."""
        self.note("remote offset read at run time", entry is None)
        return np.arange(self.program.replicas), (operands[-1] > 0).astype(int) if entry is None else entry

    def remote_load(self, shape, *operands, entry):
        return self.remote[shape][self.entries(entry, operands)]

    def remote_store(self, shape, data, *operands, entry):
        contents = self.remote_load(shape, *operands, entry=entry)
        contents[self.active] = data[self.active]
        self.remote[shape][self.entries(entry, operands)] = contents

    def members(self, groups):
        """For each replica, the members of its group."""
        self.note("collective over part of the replicas", 1 < groups.count(0) < self.program.replicas)
        return [[other for other, theirs in enumerate(groups) if theirs == own] for own in groups]

    def all_reduce(self, shape, data, reduction, groups):
        self.check_exact(data * groups.count(0))
        return np.array([REDUCTIONS[reduction](data[members], 0) for members in self.members(groups)])

    def reduce_scatter(self, shape, data, reduction, groups):
        flat, size = self.all_reduce(shape, data, reduction, groups).reshape(len(data), -1), groups.count(0)
        chunks = np.pad(flat, [(0, 0), (0, size * shape[0] - flat.shape[1])]).reshape(len(data), size, -1)
        return np.array([chunks[r, members.index(r)] for r, members in enumerate(self.members(groups))])

    def all_gather(self, shape, data, groups):
        return np.array([np.concatenate(data[members]) for members in self.members(groups)])

    # Control flow

    def call(self, tensors, depth, site):
        inputs = [self.copy(tensors[value]) for value in site.arguments]
        outputs = self.run_graph(site.graph, inputs, depth + 1)
        self.write_back(tensors, site, inputs)
        return outputs

    def write_back(self, tensors, site, inputs):
        arguments = [tensors[value] for value in site.arguments]
        changed = [
            not np.array_equal(self.load(a), self.load(b)) for a, b in zip(arguments, inputs, strict=True)
        ]
        for index, by_ref in enumerate(_by_ref(site)):
            if changed[index]:
                self.note("write to a by-reference input" if by_ref else "write to a by-value input")
                self.note(
                    "set_parent_input_modified", by_ref and site.graph.inputs[index] not in site.graph.by_ref
                )
                others = arguments[:index] + arguments[index + 1 :]
                self.note(
                    "overlapping arguments", by_ref and any(_overlap(arguments[index], x) for x in others)
                )
            if by_ref:
                self.write(arguments[index], self.load(inputs[index]))

    def repeat(self, tensors, depth, site, count):
        graph, by_ref, carries = site.graph, _by_ref(site), len(site.graph.outputs)
        self.note(f"repeat {count} times")
        if count > 1:
            self.note("by-reference carried input", any(by_ref[:carries]))
            self.note("by-reference implicit input", any(by_ref[carries:]))
            moved = (
                out in graph.inputs[:carries] and out != graph.inputs[i]
                for i, out in enumerate(graph.outputs)
            )
            self.note("swapped carries", any(moved))
        starts = [self.copy(tensors[value]) for value in site.arguments]
        for _ in range(count):
            inputs = [self.copy(start) for start in starts]
            starts[:carries] = self.run_graph(graph, inputs, depth + 1)
            for index in range(carries, len(starts)):
                if by_ref[index]:
                    starts[index] = inputs[index]
        if count:
            self.write_back(tensors, site, inputs)
        return starts[:carries]

    def if_positive(self, tensors, depth, tested, then, otherwise):
        enclosing, positive = self.active, self.load(tested) > 0
        self.note("replicas that take different branches", len(set(positive[enclosing])) == 2)
        results = [self.allocate(self.init(value.shape)) for value in then.graph.outputs]
        for site, taken in ((then, positive), (otherwise, ~positive)):
            self.active = enclosing & taken
            self.note("by-reference input of a branch", any(_by_ref(site)))
            if self.active.any():
                for result, output in zip(results, self.call(tensors, depth, site), strict=True):
                    self.store(result, self.load(output))
        self.active = enclosing
        return results


def _by_ref(site):
    pairs = zip(site.graph.inputs, site.arguments, strict=True)
    return [inner in site.graph.by_ref or outer in site.modified for inner, outer in pairs]


def _overlap(a, b):
    return not set(a.ravel().tolist()).isdisjoint(b.ravel().tolist())


def _is_strided(tensor):
    return all(len(np.unique(np.diff(tensor, axis=axis))) <= 1 for axis in range(tensor.ndim))
