"""Random kernels for `tiles.map`, and their comparison between back ends.

Whatever feeds another op is exact on every back end. A result that depends on the order of its terms, or on an
elementary function, only leaves the kernel.
"""

import math
import random

import numpy as np

import popxl
from popxl import ops, tiles
from popxl.backends import CpuBackend, LlvmBackend, ReferenceBackend
from popxl.dtype_sets import numeric_dtype
from popxl.errors import BadValueError
from popxl.ops.indexing import put_along_axis_
from tests.building import store

ROWS = 4
ON_IPUS = [
    popxl.bool,
    popxl.float16,
    *[popxl.float32, popxl.int32] * 3,
    popxl.uint32,
    popxl.int64,
    popxl.uint64,
]
ON_IPUS += [popxl.int8, popxl.uint8, popxl.int16, popxl.uint16]
ON_HOSTS = [*ON_IPUS, popxl.bfloat16, popxl.float64]
SIZES = [1, 2, 3, 4, 5, 7, 16, 19, 37]
# Of a result's largest element, or of 1.
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-12}

ON_NUMBERS = [ops.add, ops.sub, ops.mul, ops.div, ops.fmod, lambda a, b: -a, lambda a, b: ops.abs(a)]
ON_NUMBERS += [lambda a, b: ops.sign(a), lambda a, b: ops.sqrt(a), lambda a, b: ops.relu(a) + 0]
ON_NUMBERS += [lambda a, b: ops.maximum(a, b) + 0, lambda a, b: ops.minimum(a, b) + 0]  # either zero may win
ON_FLOATS = [
    lambda a, b, op=op: op(a) for op in (ops.floor, ops.ceil, ops.round, ops.isnan, ops.isinf, ops.isfinite)
]
ON_INTEGERS = [ops.bitwise_and, ops.bitwise_or, ops.bitwise_xor, ops.shift_left, ops.shift_right, ops.pow]
ON_INTEGERS += [lambda a, b: ops.bitwise_not(a)]
ON_BOOLS = [ops.logical_and, ops.logical_or, ops.bitwise_xor, lambda a, b: ops.logical_not(a)]
COMPARISONS = [ops.equal, ops.greater, ops.greater_equal, ops.not_equal]
ELEMENTARY = [ops.exp, ops.sin, ops.cos, ops.tanh, ops.erf, ops.sigmoid, ops.gelu, ops.swish]
ELEMENTARY += [
    lambda t: ops.log(ops.abs(t) + 1),
    lambda t: ops.log2(t * t + 1),
    lambda t: ops.pow(ops.abs(t) + 1, t),
]


def numbers(rng, dtype, shape):
    """Small values, with some at the ends of the dtype's range."""
    choices = [0, 1]
    if dtype.is_int:
        limits = np.iinfo(dtype.as_numpy())
        choices = [*range(9), 33, limits.max, limits.max // 3, *([-1, -5, limits.min] if limits.min else [])]
    elif dtype.is_floating_point:
        choices = [0, 0.5, -2.5, 1, *(rng.uniform(-9, 9) for _ in range(40))]
        choices += [math.inf, -math.inf, math.nan, 3e4, 1e-6] * (rng.random() < 0.3)
    return np.array(rng.choices(choices, k=math.prod(shape)), numeric_dtype(dtype)).reshape(shape)


class Body:
    """Adds random ops to the current graph. `on_ipus` keeps float16 finite, and `may_fail` lets indices be checked."""

    def __init__(self, rng, values, on_ipus, may_fail, depth=0):
        self.rng, self.values, self.depth = rng, list(values), depth
        self.on_ipus, self.may_fail, self.dtypes = on_ipus, may_fail, ON_IPUS if on_ipus else ON_HOSTS

    def grow(self, count):
        moves = [self.elementwise] * 6 + [self.view, self.join, self.shifted, self.indexed] * 2
        moves += [self.converted, self.reduced, self.sorted] + [self.loop, self.branch] * (self.depth < 2)
        for _ in range(count):
            made = self.rng.choice(moves)(self.pick())
            self.values += [t for t in (made if isinstance(made, tuple) else [made]) if 0 < t.nelms < 2000]
        return self

    def pick(self):
        return self.rng.choice(self.values[-3:] if self.rng.random() < 0.6 else self.values)

    def cast(self, t, dtype):
        if self.on_ipus and dtype is popxl.float16:
            t = ops.clip(ops.cast(t, popxl.float32), -99, 99) + 0
        return ops.cast(t, dtype)

    def like(self, shape, dtype):
        """Some value, or a constant, in a shape that broadcasts to this one."""
        if self.rng.random() < 0.2:
            return popxl.constant(
                numbers(self.rng, dtype, shape[self.rng.randint(0, len(shape)) :]), dtype, downcast=False
            )
        t, size = (
            self.rng.choice([t for t in self.values if t.shape == shape] or self.values),
            math.prod(shape),
        )
        if t.shape != shape:
            flat = t.flatten()
            t = ops.broadcast_to(flat, (-(-size // t.nelms), t.nelms)).flatten()[:size].reshape(shape)
        return self.cast(t, dtype)

    def full(self, shape, dtype):
        return ops.broadcast_to(self.like(shape, dtype), shape)

    def elementwise(self, t):
        other, choice = self.like(t.shape, t.dtype), self.rng.random()
        if choice < 0.12:
            return ops.where(self.like(t.shape, popxl.bool), t, other)
        if t.dtype is popxl.bool or choice < 0.22:
            return self.rng.choice(ON_BOOLS if t.dtype is popxl.bool else COMPARISONS)(t, other)
        op = self.rng.choice(ON_NUMBERS + (ON_INTEGERS if t.dtype.is_int else ON_FLOATS))
        if self.on_ipus and t.dtype is popxl.float16:
            return (ops.mul if op is ops.div else op)(self.cast(t, t.dtype), self.cast(other, t.dtype))
        return op(t, other)

    def converted(self, t):
        if t.dtype.is_int and self.rng.random() < 0.3:
            return ops.bitcast(
                t, self.rng.choice([d for d in self.dtypes if d.is_int and d.itemsize == t.dtype.itemsize])
            )
        return self.cast(t, self.rng.choice(self.dtypes))

    def with_axis(self, t):
        t = t if t.rank else t.reshape((1,))
        return t, self.rng.randrange(t.rank)

    def view(self, t):
        (t, axis), rng = self.with_axis(t), self.rng
        part = slice(rng.randrange(t.shape[axis]), None, rng.choice([1, 1, 2, -1]))
        rows = rng.choice([n for n in SIZES if t.nelms % n == 0])
        if rng.random() < 0.5:
            return t[(slice(None),) * axis + (part,)]
        return t.transpose(rng.sample(range(t.rank), t.rank)) if rng.random() < 0.5 else t.reshape((rows, -1))

    def join(self, t):
        t, axis = self.with_axis(t)
        if self.rng.random() < 0.5:
            widths = [(self.rng.randrange(3), self.rng.randrange(2)) for _ in t.shape]
            return ops.pad(
                t, widths, self.rng.choice(["constant", "constant", "wrap"]), self.rng.randrange(2)
            )
        shape = (*t.shape[:axis], self.rng.randint(1, 3), *t.shape[axis + 1 :])
        return ops.concat(self.rng.sample([t, self.full(shape, t.dtype)], 2), axis)

    def shifted(self, t):
        """A stencil, whose result may overwrite its operand."""
        t = ops.cast(self.with_axis(t)[0], self.rng.choice([popxl.float32, popxl.int32]))
        padded = ops.pad(t, 1)
        a, b = (padded[tuple(slice(s := self.rng.randrange(3), s + n) for n in t.shape)] for _ in range(2))
        return a - b if self.rng.random() < 0.6 else ops.var_updates.copy_var_update_(t, a - b)

    def positions(self, shape, limit, checked):
        t = self.full(shape, self.rng.choice([d for d in self.dtypes if d.is_int]))
        if checked and self.rng.random() < 0.8:
            return ops.abs(ops.cast(t, popxl.int32) % limit)
        return t

    def indexed(self, t):
        (t, axis), rng, checked = self.with_axis(t), self.rng, self.may_fail and self.rng.random() < 0.5
        limit, size, choice = t.shape[axis], rng.randint(1, t.shape[axis]), rng.randrange(5)
        window = (*t.shape[:axis], size, *t.shape[axis + 1 :])
        if choice == 0:
            return ops.gather(t, self.positions((size,), limit, checked), axis, zero_OOR=not checked)
        if choice == 1:
            return ops.take_along_axis(t, self.positions(window, limit, checked), axis, zero_OOR=not checked)
        if choice == 2:
            return ops.dynamic_slice(
                t, self.positions((), limit, checked), [axis], [size], False, zero_OOR=not checked
            )
        values = self.full(window, t.dtype)
        if choice == 3:
            start = self.positions((), limit, checked)
            return ops.dynamic_update(t, start, values, [axis], [size], False, skip_OOR=not checked)
        combine = rng.choice(["assign", "sum", "max", "min"]) if t.dtype.is_int else "assign"
        return put_along_axis_(ops.identity(t), self.positions(window, limit, False), values, axis, combine)

    def axes(self, t):
        return self.rng.sample(range(t.rank), self.rng.randint(1, t.rank))

    def product(self, t, operand):
        other = operand(self.full((t.shape[-1], self.rng.choice(SIZES)), t.dtype))
        return t @ (other if self.rng.random() < 0.7 else other[:, 0])

    def reduced(self, t):
        (t, axis), choice = self.with_axis(t), self.rng.randrange(6)
        if t.dtype is popxl.bool or choice < 2:
            extreme = self.rng.choice([ops.max, ops.min])(t, self.axes(t), self.rng.random() < 0.5)
            return extreme + 0 if t.dtype.is_floating_point else extreme
        if choice == 2 or not t.dtype.is_int:
            return self.rng.choice([ops.argmax, ops.argmin])(t, axis)
        if choice == 3:
            return self.rng.choice([ops.sum, ops.prod])(t, self.axes(t))
        return ops.cumsum(t, axis) if choice == 4 else self.product(t, lambda t: t)

    def sorted(self, t):
        t, axis = self.with_axis(ops.cast(t, popxl.int8) if t.dtype is popxl.bool else t)
        return ops.argsort(t, axis, self.rng.random() < 0.5)

    def inexact(self, elementary):
        """A result that is the same everywhere only to within rounding."""
        dtype, rng = self.rng.choice([d for d in self.dtypes if d.is_floating_point]), self.rng

        def tame(t):
            return ops.cast(ops.clip(ops.cast(t, popxl.float32), -2, 2), dtype)

        t, axis = self.with_axis(tame(self.pick()))
        if elementary:
            return rng.choice(ELEMENTARY)(t)
        sums = [
            lambda: ops.sum(ops.abs(t), self.axes(t)),
            lambda: ops.cumsum(t, axis),
            lambda: ops.softmax(t, axis),
        ]
        return rng.choice([*sums, lambda: self.product(t, tame)])()

    def graph(self, state, ending):
        """A graph of the state, whose results `ending` takes from a random body."""

        def traced(*inputs):
            inner = Body(self.rng, inputs, self.on_ipus, self.may_fail, self.depth + 1)
            return ending(inner.grow(self.rng.randint(1, 4)), *inputs)

        return popxl.gir().create_graph(traced, *state)

    def following(self, *state):
        return tuple(self.full(t.shape, t.dtype) for t in state)

    def loop(self, t):
        state = (t, self.pick())
        if self.rng.random() < 0.4:
            return tuple(ops.repeat(self.graph(state, Body.following), self.rng.randint(1, 3), *state))
        state = (self.full((), popxl.int32) % 4, *state)
        body = self.graph(state, lambda inner, trips, *rest: (trips - 1, *inner.following(*rest)))
        goes_on = popxl.gir().create_graph(lambda trips: ops.greater(trips, popxl.constant(0)), state[0])
        return tuple(ops.while_loop(goes_on, body, *state))

    def branch(self, t):
        state, condition = [t, self.pick()], ops.greater(self.full((), popxl.float32), popxl.constant(1.0))
        branches = (self.graph(state, Body.following) for _ in range(2))
        return tuple(ops.conditional(condition, *branches, state, state))


def operand(rng, dtypes, where, feeds):
    """Rows on the tiles, which get there in one of several ways."""
    dtype, shape = rng.choice(dtypes), tuple(rng.choices(SIZES, k=rng.choice([0, 1, 1, 2, 2])))
    shape = shape if rng.random() < 0.8 else (2, 3, rng.choice(SIZES))
    stream = popxl.h2d_stream((ROWS, *shape), dtype)
    feeds[stream] = numbers(rng, dtype, stream.shape)
    t, choice = ops.host_load(stream), rng.randrange(6)
    if choice == 0:
        return tiles.replicate(t[0], where)
    if choice == 1:
        return tiles.exchange(tiles.put(t, where), rng.choices(range(ROWS), k=ROWS))
    if choice == 2:
        return tiles.put(t.reshape((*shape, ROWS)).transpose(), where)
    return tiles.put(t[..., ::-1] if choice == 3 else t, where)


def add_kernel(seed, feeds, on_ipus=False, may_fail=False):
    """Map a random kernel in the current graph. Of the streams that it returns, the last two are inexact."""
    rng = random.Random(seed)
    where = rng.choices(range(1472), k=ROWS - 1)
    where.append(where[0])

    def kernel(*rows):
        body = Body(rng, rows, on_ipus, may_fail).grow(rng.randint(3, 12))
        return *body.values[-2:], body.pick(), body.inexact(elementary=True), body.inexact(elementary=False)

    operands = [
        operand(rng, ON_IPUS if on_ipus else ON_HOSTS, where, feeds) for _ in range(rng.randint(1, 3))
    ]
    return [store(result.tensor) for result in tiles.map(kernel, *operands)]


def add_stray_indices():
    """Map lookups and updates at the ends of each integer's range. It returns what each stream must hold."""
    table, expected = np.arange(1, 19, dtype=np.float32).reshape(3, 6), {}

    def kernel(row, picks):
        found = ops.gather(row, picks, zero_OOR=True)
        return found, put_along_axis_(row, picks, -found, 0, "assign")

    for dtype in (popxl.int8, popxl.int32, popxl.uint32, popxl.int64, popxl.uint64):
        limits = np.iinfo(dtype.as_numpy())
        # The last is 2 in its low bits.
        picks = [5, 6, limits.max, limits.min or 7, -1 if limits.min else 8, (limits.max + 1) // 2 + 2]
        operands = popxl.constant(table), popxl.constant(np.array([picks] * 3, limits.dtype), downcast=False)
        found, updated = tiles.map(kernel, *(tiles.put(t, range(3)) for t in operands))
        expected[store(found.tensor)] = table[:, 5:] * [1, 0, 0, 0, 0, 0]
        expected[store(updated.tensor)] = table * [1, 1, 1, 1, 1, -1]
    return expected


def add_loop_of_maps(seed):
    """A random loop whose state goes through exchanges and maps, in rows too large to be worth copying."""
    rng = random.Random(seed)
    where = range(rng.choice([1, 3, 5]))
    pairs = [
        lambda a, b: (a + b, a * 3 - b),
        lambda a, b: (a[::-1, ::-1], b),
        lambda a, b: (
            ops.concat([b[:, -1:], a[:, :-1]], 1) + ops.concat([a[:, 1:], b[:, :1]], 1),
            a[::-1] * 5,
        ),
    ]

    def operand(values):
        t = rng.choice(values)
        t = tiles.exchange(t, rng.choices(where, k=len(where))) if rng.random() < 0.5 else t
        return (
            tiles.put(rng.choice([t.tensor[::-1], t.tensor[..., ::-1]]), where) if rng.random() < 0.3 else t
        )

    def step(left, *values):
        for _ in range(rng.randint(1, 3)):
            values += tiles.map(rng.choice(pairs), operand(values), operand(values))
        return left - 1, values[-2], rng.choice(values)

    trips, starts = rng.randint(3, 7), np.random.default_rng(seed).integers(99, size=(2, len(where), 30, 36))
    state = popxl.constant(trips), *(tiles.put(popxl.variable(start), where) for start in starts)
    body = popxl.gir().create_graph(step, *state)
    goes_on = popxl.gir().create_graph(lambda left: ops.greater(left, popxl.constant(0)), state[0])
    results = ops.repeat(body, trips, *state) if rng.random() < 0.5 else ops.while_loop(goes_on, body, *state)
    return [store(t.tensor) for t in results[1:]]


def outcome(ir, feeds, device="cpu", **options):
    """What a run returns, or the message of its error."""
    with popxl.Session(ir, device, options=popxl.CompilationOptions(**options)) as session:
        try:
            return session.run(feeds)
        except BadValueError as error:
            return str(error)


def assert_agreement(found, expected, streams, note, exact=3):
    """The first `exact` results must be equal."""
    if isinstance(found, str) or isinstance(expected, str):
        assert found == expected, f"{note}: {found} != {expected}"
        return
    for position, stream in enumerate(streams):
        a, b = (results[stream].view(numeric_dtype(stream.dtype)) for results in (found, expected))
        if stream.dtype.is_floating_point:
            a, b = a.astype(np.float64), b.astype(np.float64)
        if position < exact:
            assert np.array_equal(a, b, equal_nan=True), f"{note}: result {position} differs\n{a}\n{b}"
        else:
            slack = TOLERANCES[stream.dtype.name] * np.nanmax(np.abs(b), initial=1)
            assert np.allclose(a, b, 0, slack, equal_nan=True), (
                f"{note}: result {position} is far off\n{a}\n{b}"
            )


def check(seed, disabled=(), in_loop=False):
    """The engine and LLVM agree with the reference, and with each other also on the bits of elementary functions."""
    ir, feeds = popxl.Ir(), {}
    with ir.main_graph, popxl.in_sequence():
        streams = add_loop_of_maps(seed) if in_loop else add_kernel(seed, feeds, may_fail=seed % 3 == 0)
    engine = outcome(ir, feeds, backend=CpuBackend())
    native = outcome(ir, feeds, backend=LlvmBackend(), disabled=disabled, verify_passes=True)
    assert_agreement(
        engine, outcome(ir, feeds, backend=ReferenceBackend()), streams, f"kernel {seed} on the engine"
    )
    assert_agreement(native, engine, streams, f"kernel {seed} with LLVM", exact=4)
