"""The table of op cases: one row buys every check.

Each module of `tests/ops/cases` exports a list, `CASES`, and is found automatically. A public op with no
row fails the suite. `pytest tests/ops/test_table.py -k family` runs the rows of `cases/family.py`.

    Case(ops.log, torch.log, [(3, 67)], data=positive)
    Case(ops.relu, torch.relu, [(3, 67)], in_place=ops.relu_, also=SIGNED, exact=True)
    Case(ops.sum, lambda t: t.sum(1), [(3, 67)], kwargs={"axis": 1}, rejects=[Reject(ShapeError, axis=2)])
    Case(ops.gather, lambda t, i: t[i], [(9, 5), Input((4,), between(0, 9), "int32")])
    Case(ops.concat, lambda *ts: torch.cat(ts), [(2,), (3,)], call=lambda op, *ts: op(ts), view=ops.concat_)
    Case(ops.bitwise_not, on_arrays(np.invert), [(67,)], dtypes=INTEGERS, data=any_bits)

The oracle is a PyTorch function of the inputs. It gets floats as float64 and integers as int64, after they
were rounded to the dtype under test. It may return several results. `on_arrays` makes an oracle of a NumPy
function, which gets floats as float64 and integers as they are, and has no gradient of its own.

An op that is not a function of values (control flow, transfers, collectives) gets a row whose `call` is a
small program. It runs under `in_sequence`, and may make graphs, streams, buffers and variables
(`popxl.gcg().ir` is the Ir). With `replicas`, each replica gets its own data, and the oracle's arguments and
results have a leading replica axis:

    Case(all_reduce, lambda t: t.sum(0).expand_as(t), [(5,)], replicas=4, gradient=NO_GRADIENT)

`checks.py` holds what a row buys. For a rule that fits no row, write a test with `programs.evaluate`.
"""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
FLOAT8 = ("float8_143", "float8_152")
COMPLEX = ("complex64", "complex128")
OTHER_REALS = ("float64", *INTEGERS)
OTHER_NUMBERS = OTHER_REALS + COMPLEX
OTHER_DTYPES = (*OTHER_NUMBERS, "bool", *FLOAT8)

FROM_ORACLE = "the oracle's own gradient"
NO_GRADIENT = "autodiff must refuse every input"
UNCHECKED = "the row says nothing about gradients"


def normal(rng, shape, dtype):
    """Data of both signs. Integers are small, and unsigned ones positive."""
    if dtype.kind in "iub":
        return rng.integers(-9 if dtype.kind == "i" else 0, 2 if dtype.kind == "b" else 10, shape)
    return rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype.kind == "c" else 0)


def between(low, high):
    """Data that is uniform on [low, high)."""
    return lambda rng, shape, dtype: (rng.integers if dtype.kind in "iu" else rng.uniform)(low, high, shape)


def positive(rng, shape, dtype):
    return between(1, 10)(rng, shape, dtype) if dtype.kind in "iu" else rng.uniform(0.25, 3, shape)


def distinct(rng, shape, dtype):
    """Data with no ties, even in float16, for up to 4096 elements."""
    size = int(np.prod(shape))
    ranks = rng.permutation(size).reshape(shape)
    return ranks if dtype.kind in "iu" else (ranks - size // 2) / 64


def any_bits(rng, shape, dtype):
    """Data over the dtype's whole range: for floats that includes subnormals, infinities and NaN."""
    if dtype.kind == "b":
        return normal(rng, shape, dtype)
    return np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)


@dataclass
class Input:
    """An operand with data or a dtype of its own. A bare shape stands for `Input(shape)`.

    Only floating inputs are differentiated. With `differentiable=False`, autodiff must refuse this one.
    """

    shape: tuple
    data: Callable | None = None
    dtype: str | None = None
    differentiable: bool = True


def given(values, dtype=None, differentiable=True):
    """An operand with these very values, on every replica."""
    return Input(np.shape(values), lambda _, shape, __: np.broadcast_to(values, shape), dtype, differentiable)


class Reject:
    """The row's call must raise `error`, naming the user's line, with other inputs, dtype or keywords."""

    def __init__(self, error, inputs=None, *, dtype=None, call=None, match=None, **kwargs):
        self.error, self.inputs, self.dtype, self.call = error, inputs, dtype, call
        self.match, self.kwargs = match, kwargs


def on_arrays(function):
    """An oracle that is a NumPy function."""

    def oracle(*arrays):
        return function(*arrays)

    oracle.takes_arrays = True
    return oracle


def magnitude(t):
    """`torch.abs`, whose own second gradient makes PyTorch spend seconds importing its compiler."""
    return t * t.detach().sign()


@dataclass
class Case:
    """One row.

    Attributes:
        op: The op under test.
        oracle: The expected result or results.
        inputs: A shape or an `Input` per operand.
        kwargs: The op's other arguments.
        call: `call(op, *tensors, **kwargs)` makes the results, if `op(*tensors, **kwargs)` does not.
        name: Tells this row from the op's others in the test's id.
        data: `data(rng, shape, numpy_dtype)` makes the inputs that have none of their own.
        dtypes: The dtypes that get every check. Inputs with no dtype of their own take each in turn.
            An op's first row with both defaults also has its values and gradients checked in bfloat16.
        also: More dtypes, in which only values are checked.
        results: A dtype per result. None, the default, means the dtype under test, or bool if the oracle's is.
        exact: Values equal the oracle's once it is rounded to their dtype. Integers always must.
        tolerance: Multiplies the error allowed in values and gradients.
        gradient: FROM_ORACLE, NO_GRADIENT, UNCHECKED, or, where PopXL differs from PyTorch, a PyTorch function
            `gradient(*seeds, *inputs)` with a seed per floating result and a result per differentiable input.
        twice: Whether to check gradients of gradients. They need a differentiable oracle or `gradient`.
        saves: How many forward tensors the gradient graph takes, if the row fixes that.
        in_place: The form that overwrites the first input. It is `op` itself for an op with no other form.
        view: The form whose result is a view of the inputs.
        rejects: Calls that must fail.
        replicas: The replication factor.
        covers: Other public ops that `call` exercises.
    """

    op: Callable
    oracle: Callable
    inputs: Sequence
    kwargs: dict = field(default_factory=dict)
    call: Callable | None = None
    name: str = ""
    data: Callable = normal
    dtypes: Sequence[str] = ("float32", "float16")
    also: Sequence[str] = ()
    results: Sequence[str | None] | None = None
    exact: bool = False
    tolerance: float = 1
    gradient: str | Callable = FROM_ORACLE
    twice: bool = True
    saves: int | None = None
    in_place: Callable | None = None
    view: Callable | None = None
    rejects: Sequence[Reject] = ()
    replicas: int = 1
    covers: Sequence[Callable] = ()

    def __post_init__(self):
        self.inputs = [entry if isinstance(entry, Input) else Input(tuple(entry)) for entry in self.inputs]
        if self.gradient is FROM_ORACLE and (self.takes_arrays or self.in_place is self.op):
            self.gradient = UNCHECKED

    @property
    def takes_arrays(self):
        return hasattr(self.oracle, "takes_arrays")

    def apply(self, op, tensors):
        """The list of results of one form of the op."""
        results = self.call(op, *tensors, **self.kwargs) if self.call else op(*tensors, **self.kwargs)
        return as_list(results)

    def __str__(self):
        shapes = ",".join("x".join(map(str, entry.shape)) or "scalar" for entry in self.inputs)
        return f"{self.op.__name__}-{self.name or shapes}"


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def all_cases():
    """Every row, with the name of its family."""
    torch.set_num_threads(1)  # the oracles' tensors are tiny
    for module in pkgutil.iter_modules([str(Path(__file__).with_name("cases"))]):
        for case in importlib.import_module(f"tests.ops.cases.{module.name}").CASES:
            yield module.name, case


def ipu_cases():
    """As `all_cases`, without bfloat16, which an IPU lacks."""
    for family, case in all_cases():
        dtypes, also = ([name for name in names if name != "bfloat16"] for names in (case.dtypes, case.also))
        if dtypes and "bfloat16" not in (*(case.results or ()), *(entry.dtype for entry in case.inputs)):
            yield family, replace(case, dtypes=dtypes, also=also)
