"""Makes random programs that are dense in aliasing."""

import itertools
import math
import random

from tests.property.programs import REMOTE_ENTRIES, Program, Site
from tests.property.values import ValueMaker

MAX_COST = 120
MAX_DEPTH = 3
WRITES = ("add_", "relu_", "scaled_add_", "accumulate_", "increment_mod_", "accumulator_scale_")
GROUPINGS = {2: [(0, 0), (0, 0), (0, 1)], 4: [(0, 0, 0, 0), (0, 0, 1, 1), (0, 1, 0, 1), (0, 1, 2, 3)]}
CAST_DTYPES = ("float16", "float32", "int32", "bool")


def generate(seed, dtype=None, patterns=False):
    """The program for a seed. Unless `dtype` is given, it draws one other than bfloat16, which IPUs lack.

    With `patterns`, it also has the runs of steps that the CPU back end looks for, with writes among them.
    """
    rng = random.Random(seed)
    dtype = dtype or rng.choice(["float32"] * 6 + ["float16"] * 2 + ["float64", "int32", "int64"])
    program = Program(dtype, replicas=rng.choice([1, 1, 1, 2, 4]), in_sequence=rng.random() < 0.5)
    sizes = rng.choice([(2,), (2, 3), (2, 4), (1, 2, 3, 4, 6), (3,), (5, 24), (0, 1, 2, 3), (7, 17)])
    if rng.random() < 0.03:  # enough for kernels to work in blocks and on several threads
        sizes = (3, 70, 290)
    names = (f"t{number}" for number in itertools.count())
    maker = (PatternMaker if patterns else GraphMaker)(rng, program, sizes, names, depth=0)
    maker.declare([maker.shape() for _ in range(rng.randint(1, 3))])
    maker.fill(rng.randint(3, 22))
    for value in maker.values:
        if rng.random() < 0.25 or value is maker.values[-1]:
            maker.emit("host_store", [value])
    maker.finish([])
    return program


class GraphMaker(ValueMaker):
    """Appends random steps to one graph."""

    def __init__(self, rng, program, sizes, names, depth, may_communicate=True):
        super().__init__(rng, sizes, names)
        self.program, self.depth = program, depth
        self.may_communicate = may_communicate and program.replicas > 1

    def declare(self, shapes):
        self.graph.inputs = self.new_values(shapes)
        if self.depth:
            self.graph.by_ref = [value for value in self.graph.inputs if self.rng.random() < 0.45]

    def actions(self):
        """Each with its weight."""
        actions = {self.view: 6, self.write: 6, self.chain: 4, self.reduce: 1, self.matmul: 2, self.window: 1}
        if "float" in self.program.dtype:
            actions |= {self.softmax: 0.7, self.layer_norm: 0.5, self.convolve: 0.7}
        actions |= {self.transfer: 2, self.remote: 1, self.collective: 2 * self.may_communicate}
        if self.depth < MAX_DEPTH:
            weight = 1 / (1 + self.depth)
            actions |= {self.call: 2 * weight, self.repeat: 1.5 * weight, self.conditional: weight}
        return actions

    def fill(self, count):
        actions = self.actions()
        for action in self.rng.choices(list(actions), list(actions.values()), k=count):
            if self.graph.cost < MAX_COST >> self.depth:
                action()

    def finish(self, output_shapes):
        self.graph.outputs = [self.shaped(shape) for shape in output_shapes]
        self.graph.name = f"g{len(self.program.graphs)}" if self.depth else "main"
        self.program.graphs.append(self.graph)
        return self.graph

    # Computing

    def write(self):
        target = self.view() if self.rng.random() < 0.3 else self.any_value()
        shape = target.shape
        op = self.rng.choice([*WRITES, "add_", "copy_var_update_", "copy_var_update_"])
        if op == "increment_mod_" and self.program.dtype.endswith("64"):  # which it refuses
            op = "add_"
        if op == "add_":
            self.emit(op, [target, self.broadcastable(shape)], shape)
        elif op == "scaled_add_":
            self.emit(op, [target, self.shaped(shape)], shape, a=self.factor(), b=self.factor())
        elif op == "accumulate_":
            self.emit(op, [target, self.shaped(shape)], shape, f=self.factor())
        elif op == "accumulator_scale_":
            self.emit(op, [target], shape, f=self.factor())
        elif op == "increment_mod_":
            self.emit(op, [target], shape, increment=2, modulus=5)
        else:
            self.emit(op, [target, self.shaped(shape)] if op == "copy_var_update_" else [target], shape)

    def factor(self):
        return self.rng.choice([1.0, 1.0, -1.0, 2.0, 0.0])

    def chain(self, x=None):
        x = x or self.any_value()
        for _ in range(self.rng.randint(1, 3)):
            op = self.rng.choice(["add", "add", "sub", "mul", "maximum", "negate", "relu", "clip", "select"])
            if self.rng.random() < 0.1:
                x = self.emit("cast_and_back", [x], x.shape, dtype=self.rng.choice(CAST_DTYPES))
            others = {"negate": 0, "relu": 0, "clip": 0, "select": 2}.get(op, 1)
            operands = [x, *(self.broadcastable(x.shape) for _ in range(others))]
            self.rng.shuffle(operands)
            x = self.emit(op, operands, x.shape)
        if self.rng.random() < 0.3:
            self.emit("copy_var_update_", [self.shaped(x.shape), x], x.shape)
        return x

    def reduce(self):
        if x := self.pick(len):
            axis = self.rng.randrange(len(x.shape))
            op = self.rng.choice(["sum", "cumsum", "max" if x.shape[axis] else "sum"])
            self.emit(op, [x], x.shape if op == "cumsum" else x.shape[:axis] + x.shape[axis + 1 :], axis=axis)

    def softmax(self):
        if x := self.pick(len):
            self.chain(self.emit("likely", [x], x.shape, axis=self.rng.randrange(len(x.shape))))

    def layer_norm(self):
        if x := self.pick(lambda shape: len(shape) == 2 and math.prod(shape)):
            gain, bias = self.shaped(x.shape[1:]), self.shaped(x.shape[1:])
            self.chain(self.emit("outstanding", [x, gain, bias], x.shape))

    def convolve(self):
        batch, channels, filters, kernel, stride = (self.rng.randint(1, 3) for _ in range(5))
        size, padding = self.rng.randint(kernel, 5), self.rng.randint(0, 1)
        operands = [
            self.shaped((batch, channels, size, size)),
            self.shaped((filters, channels, kernel, kernel)),
        ]
        size = (size + 2 * padding - kernel) // stride + 1
        x = self.emit("conv", operands, (batch, filters, size, size), step=stride, padding=padding)
        x = self.chain(x) if self.rng.random() < 0.6 else x
        if size > 1 and self.rng.random() < 0.7:
            self.emit("max_pool", [x], (batch, filters, size // 2, size // 2))

    def window(self):
        """Read or write a window that starts at 0 or at `start`, as a scalar decides at run time."""
        if x := self.pick(lambda shape: shape and math.prod(shape)):
            axis = self.rng.randrange(len(x.shape))
            start, size = self.rng.randrange(x.shape[axis]), self.rng.randint(1, x.shape[axis])
            shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
            where = {"axis": axis, "start": start, "size": size}
            if self.rng.random() < 0.4:
                self.emit("dynamic_slice", [x, self.shaped(())], shape, **where)
            else:
                self.emit("dynamic_update_", [x, self.shaped(()), self.shaped(shape)], x.shape, **where)

    def matmul(self):
        columns = self.rng.choice(self.sizes)
        x = self.pick(lambda shape: shape and math.prod(shape) * columns <= 8 * self.max_elements)
        if x is None:
            return
        tail = self.rng.choice([(columns,), (columns,), x.shape[-1:] if x.shape[-1] < 30 else (), ()])
        batch = x.shape[:-2] if tail and self.rng.random() < 0.5 else ()
        product = self.emit("matmul", [x, self.shaped((*batch, x.shape[-1], *tail))], x.shape[:-1] + tail)
        if self.rng.random() < 0.3:
            self.write()
        if self.rng.random() < 0.7:
            self.chain(product)

    # Moving data

    def transfer(self):
        if self.rng.random() < 0.5:
            self.emit("host_load", [], self.shape())
        else:
            self.emit("host_store", [self.any_value()])

    def remote(self):
        x = self.pick(math.prod)
        for op in self.rng.choices(["remote_store", "remote_load", "remote_load_"], k=3) if x else ():
            operands = [] if op == "remote_load" else [self.shaped(x.shape)]
            shapes = [] if op == "remote_store" else [x.shape]
            entry = self.rng.choice([*range(REMOTE_ENTRIES), None])  # None: a last, scalar operand decides
            operands += [self.shaped(())] if entry is None else []
            self.emit(op, operands, *shapes, entry=entry)

    def collective(self):
        x = self.pick(lambda shape: shape and 0 < math.prod(shape) <= self.max_elements // 4)
        if x is None:
            return
        groups = self.rng.choice(GROUPINGS[self.program.replicas])
        size, group = groups.count(0), {"groups": groups}
        op = self.rng.choice(["all_reduce", "all_reduce_", "reduce_scatter", "all_gather"])
        if op == "all_gather":
            self.emit(op, [x], (size * x.shape[0], *x.shape[1:]), **group)
        else:
            shape = (-(-math.prod(x.shape) // size),) if op == "reduce_scatter" else x.shape
            self.emit(op, [x], shape, reduction=self.rng.choice(["add", "max"]), **group)
        self.graph.communicates = True

    # Control flow

    def argument_shapes(self, least):
        """Shapes that often repeat, so that arguments can overlap and carries can swap."""
        pool = [self.any_value().shape for _ in range(2)]
        return self.rng.choices(pool, k=self.rng.randint(least, 4))

    def callee(self, input_shapes, output_shapes, fits, may_communicate=True):
        """An earlier graph that fits, or else a new one."""
        may_communicate = may_communicate and self.may_communicate
        earlier = [g for g in self.program.graphs if fits(g) and (may_communicate or not g.communicates)]
        if earlier and self.rng.random() < 0.4:
            return self.rng.choice(earlier)
        maker = type(self)(self.rng, self.program, self.sizes, self.names, self.depth + 1, may_communicate)
        maker.declare(input_shapes)
        maker.fill(self.rng.randint(0, 5))
        return maker.finish(output_shapes)

    def site(self, graph):
        arguments = tuple(self.shaped(inner.shape) for inner in graph.inputs)
        self.graph.communicates |= graph.communicates
        return Site(graph, arguments, tuple(value for value in arguments if self.rng.random() < 0.15))

    def call(self):
        shapes = self.argument_shapes(least=1)
        graph = self.callee(shapes, self.rng.choices(shapes, k=self.rng.randint(0, 2)), lambda graph: True)
        self.emit("call", [], *_shapes(graph.outputs), site=self.site(graph))
        self.graph.cost += graph.cost

    def repeat(self):
        shapes, count = self.argument_shapes(least=1), self.rng.choice([0, 1, 2, 2, 3, 3])
        graph = self.callee(
            shapes,
            shapes[: self.rng.randint(0, len(shapes))],
            lambda graph: _shapes(graph.outputs) == _shapes(graph.inputs[: len(graph.outputs)]),
        )
        self.emit("repeat", [], *_shapes(graph.outputs), site=self.site(graph), count=count)
        self.graph.cost += count * graph.cost

    def conditional(self):
        """The branch depends on the replica's data, so neither may hold a collective."""
        shapes = self.argument_shapes(least=0)
        outputs = self.rng.choices(shapes, k=self.rng.randint(0, 2)) if shapes else []
        first = self.callee(shapes, outputs, lambda graph: True, may_communicate=False)
        outputs = _shapes(first.outputs)
        shapes = self.rng.choice([shapes, self.argument_shapes(least=0)])
        second = self.callee(shapes, outputs, lambda g: _shapes(g.outputs) == outputs, may_communicate=False)
        tested = self.shaped(()) if self.rng.random() < 0.6 else self.emit("host_load", [], ())
        self.emit("if_positive", [tested], *outputs, then=self.site(first), otherwise=self.site(second))
        self.graph.cost += max(first.cost, second.cost)


class PatternMaker(GraphMaker):
    """Adds the patterns that chance would seldom make. The host sees their results, so none is pruned."""

    def actions(self):
        own = {
            self.attend: 4 * ("float" in self.program.dtype),
            self.scan: 3,
            self.expand: 2,
            self.look_up: 1.5,
        }
        return super().actions() | own | {self.read_later: 1.5 * (not self.depth)}

    def disturb(self, *values):
        """Perhaps overwrite one of the values, or anything else, or show one to the host."""
        x, draw = self.rng.choice(values), self.rng.random()
        if draw < 0.15:
            self.emit(self.rng.choice(["add_", "copy_var_update_"]), [x, self.shaped(x.shape)], x.shape)
        elif draw < 0.25:
            self.write()
        elif draw < 0.3:
            self.emit("host_store", [x])

    def attend(self):
        batch = self.rng.choice([(), (2,), (2, 1)])
        queries, keys = self.rng.choice([(2, 2), (3, 5), (4, 4), (7, 3), (17, 61)])
        depth, width = self.rng.choices([1, 2, keys], k=2)
        shape = (*batch, queries, keys)
        shared = batch if self.rng.random() < 0.7 else ()
        q, k, v = map(self.shaped, [(*batch, queries, depth), (*shared, depth, keys), (*shared, keys, width)])
        seen = [q, k, v, self.broadcastable(shape)]
        seen.append(self.emit("matmul", [q, k], shape))
        self.disturb(*seen)
        seen.append(self.emit(self.rng.choice(["add", "add_", "maximum"]), [seen[-1], seen[3]], shape))
        axis = len(shape) - 1 - (self.rng.random() < 0.1)
        seen.append(self.emit("likely", [seen[-1]], shape, axis=axis))
        seen.append(self.chain(seen[-1]) if self.rng.random() < 0.3 else seen[-1])
        for _ in range(self.rng.choice([1, 1, 2])):
            self.disturb(*seen)
            seen.append(self.emit("matmul", [seen[7], v], (*batch, queries, width)))
        if self.rng.random() < 0.3:
            left = self.shaped((*batch, width, queries))
            seen.append(self.emit("matmul", [left, seen[7]], (*batch, width, keys)))
        for result in seen[8:]:
            self.emit("host_store", [self.chain(result) if self.rng.random() < 0.3 else result])

    def scan(self):
        """A loop over rows of a table. A few of them run past its end."""
        length, (rows, width) = self.rng.randint(1, 6), self.rng.choice([(1, 1), (2, 3), (5, 16), (7, 19)])
        start, step = self.rng.choice([(0, 1), (0, 1), (length - 1, -1), (1, 1), (0, 2), (0, 0)])
        count = self.rng.choice([length, length, self.rng.randint(0, length)])
        table, state, weight = map(self.shaped, [(length, rows, width), (rows, width), (width, width)])
        trips = tuple(start + step * trip for trip in range(count))
        order = {"trips": trips, "reads": self.rng.random() < 0.7}
        result = self.emit("scan", [table, state, weight], table.shape, **order)
        self.disturb(table, weight, result)
        self.emit("copy_var_update_", [table, result], table.shape)
        self.emit("host_store", [result])

    def expand(self):
        shape = self.any_value().shape
        x = self.shaped(tuple(self.rng.choice([1, size]) for size in shape))
        expanded = self.emit("expand", [x], shape, to=shape)
        y = self.emit(self.rng.choice(["negate", "relu", "clip"]), [expanded], shape)
        self.disturb(x, expanded, y)
        self.emit("host_store", [self.chain(y)])

    def look_up(self):
        """Multiply rows that are gathered from small tables, side by side. A few are out of range."""
        seen = [self.shaped((self.rng.randint(1, 2), self.rng.choice([17, 48, 49]))) for _ in range(2)]
        parts = []
        for table in seen[: self.rng.randint(1, 2)]:
            rows = tuple(self.rng.choices(range(-1, 3), k=8))
            parts.append(self.emit("take", [table], (8, table.shape[1]), rows=rows))
            self.disturb(table, *parts)
        width = sum(part.shape[1] for part in parts)
        joined, weight = self.emit("concat", parts, (8, width), axis=1), self.shaped((width, 16))
        self.disturb(*seen, joined)
        self.emit("host_store", [self.chain(self.emit("matmul", [joined, weight], (8, 16)))])
        self.disturb(*seen, joined)
        self.emit("host_store", [self.emit("matmul", [self.shaped((3, 8)), joined], (3, width))])

    def read_later(self):
        """Read an elementwise step's result and its input again, many instructions on."""
        shape = self.rng.choice([(4, 5), (17,), (2, 3, 8)])
        x, other = self.chain(self.shaped(shape)), self.shaped(())
        y = filler = self.emit("add", [x, other], shape)
        for position in range(34):
            filler = self.emit("negate", [filler], shape)
            if position % 16 == 8:
                self.disturb(x, other, y)
        self.emit("host_store", [self.emit("maximum", [self.emit("add", [y, filler], shape), x], shape)])


def _shapes(values):
    return [value.shape for value in values]
