"""`enableFloatingPointChecks` stops a run where an op creates an infinity or a NaN."""

import itertools

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.backends import CpuBackend, ReferenceBackend
from popxl.errors import BadValueError
from tests.building import store
from tests.ops.programs import build, gradients_of

INF, NAN = np.inf, np.nan
WORDS = {"overflow": "overflow", "divide": "division by zero", "invalid": "invalid operation"}


def runner(function, *arrays, backend=CpuBackend, replicas=1, **settings):
    """A function of arrays like these, which gives the results or the error."""
    ir, feeds, outputs = build(function, arrays, replicas)
    for name, value in {"enableFloatingPointChecks": True, **settings}.items():
        setattr(ir.options, name, value)
    session = popxl.Session(
        ir, "cpu", options=popxl.CompilationOptions(backend=backend(), verify_passes=True)
    )

    def run(*data):
        try:
            with session:
                results = session.run(dict(zip(feeds, data, strict=True)))
        except BadValueError as error:
            assert WORDS[error.trap] in str(error).replace(__file__, "")
            return error
        return [results[stream] for stream in outputs]

    return run


def trap(function, *arrays, **settings):
    return getattr(runner(function, *arrays, **settings)(*arrays), "trap", None)


def numpy_trap(function, *arrays):
    try:
        with np.errstate(all="raise", under="ignore"):
            function(*arrays)
    except FloatingPointError as error:
        return str(error).split()[0]
    return None


def half(*values):
    return np.array(values, np.float16)


@pytest.mark.parametrize(("dtype", "backend"), [(np.float16, CpuBackend), (np.float32, ReferenceBackend)])
@pytest.mark.parametrize(
    ("function", "oracle"),
    [
        (ops.sub, np.subtract),
        (ops.mul, np.multiply),
        (ops.div, np.divide),
        (lambda a, b: ops.add_(ops.identity(a), b), np.add),
        (ops.fmod, np.fmod),
        (ops.log, np.log),
        (ops.log1p, np.log1p),
        (ops.sqrt, np.sqrt),
        (ops.exp, np.exp),
        (ops.maximum, np.maximum),
    ],
)
def test_traps_are_those_of_numpy(function, oracle, dtype, backend):
    values = [0, -1, 0.25, np.finfo(dtype).max, INF, -INF, NAN]
    run = runner(function, *[np.ones(2, dtype)] * oracle.nin, backend=backend)
    for operands in itertools.product(values, repeat=oracle.nin):
        arrays = [np.array([NAN, value], dtype) for value in operands]  # the NaN beside it hides nothing
        assert getattr(run(*arrays), "trap", None) == numpy_trap(oracle, *arrays), operands


@pytest.mark.parametrize("name", ["float16", "int32"])
def test_casts_trap_as_numpys_do(name):
    run = runner(lambda t: ops.cast(t, getattr(popxl, name)), np.ones(64, np.float32))
    for value in (65519, 65520, -(2.0**31), 2.0**31, INF, NAN):
        data = np.full(64, value, np.float32)
        assert getattr(run(data), "trap", None) == numpy_trap(data.astype, name), value


def test_masks_fill_values_and_guards_do_not_trap():
    def attention(x):
        scores = ops.masked_fill(x, ops.greater(x, popxl.constant(5, x.dtype)), -INF) + half(0, -INF, 0)
        return ops.softmax(scores, 0), ops.log_softmax(scores, 0), ops.sigmoid(x * -100), ops.sum(scores)

    assert trap(attention, half(1, 2, 9)) is None
    assert trap(attention, half(9, 2, 9)) == "invalid"  # all are masked
    assert trap(gradients_of(ops.prod, 1, [0]), half(0, 2), half(1)[0]) is None
    error = runner(gradients_of(ops.sqrt, 1, [0]), half(0), half(1))(half(0), half(1))
    assert (error.trap, error.kind) == ("divide", "gradient of sqrt")


def test_a_sum_is_judged_by_what_it_adds_up():
    rows = half([NAN, 1], [-INF, 1], [6e4, 6e4])
    for function in (lambda t: ops.sum(t, 1), lambda t: popxl.constant(half([1, 1])) @ t.T):
        assert (trap(function, rows[:2]), trap(function, rows)) == (None, "overflow")
    reduce = ops.collectives.replicated_all_reduce
    assert trap(reduce, half([1], [-INF]), replicas=2) is None
    assert trap(reduce, half([6e4], [6e4]), replicas=2) == "overflow"


def test_an_op_inside_a_custom_op_traps_though_its_result_is_dropped():
    @popxl.custom_op
    def guarded(t):
        return ops.where(ops.greater(t, t * 0), ops.log(t), t)

    error = runner(guarded, half(0))(half(0))
    assert (error.trap, error.kind, len(error.calls)) == ("divide", "log", 1)


@pytest.mark.parametrize("mode", [None, "true", "false"])
def test_overflow_traps_in_each_mode_and_no_value_changes(mode):
    settings = {"enableStochasticRounding": True, "partialsTypeMatMuls": "half"}
    settings["engineOptions"] = {"debug.nanOverflowMode": mode} if mode else {}

    def step(x, y):
        product = x @ y
        return product, ops.scaled_add_(ops.gelu(product), product, 0.3, 0.7) / product

    x, y = np.random.default_rng(0).uniform(0.5, 1, (2, 512, 512)).astype(np.float16)
    trapped, plain = (runner(step, x, y, enableFloatingPointChecks=on, **settings) for on in (True, False))
    np.testing.assert_array_equal(trapped(x, y), plain(x, y))
    assert trapped(x * 0, y).trap == "invalid"
    x[0, :32] = np.repeat([2e4, -2e4], 16)  # only the running sum overflows
    error = trapped(x, np.ones_like(y))
    assert (error.trap, error.kind) == ("overflow", "matmul")
    assert trap(ops.div, half(1), half(0), **settings) == "divide"


def test_a_run_that_traps_leaves_the_weights_as_they_were():
    ir = popxl.Ir()
    ir.options.enableFloatingPointChecks = True
    with ir.main_graph, popxl.in_sequence():
        source, weights = popxl.h2d_stream((), popxl.float16), [popxl.variable(half(v)) for v in (1, 6e4)]
        step = ops.host_load(source)
        for weight in weights:
            ops.var_updates.accumulate_(weight, step.reshape((1,)))
        store(step)
    with popxl.Session(ir) as session:
        session.run({source: np.float16(32)})
        with pytest.raises(BadValueError, match=r"the accumulate_ at .* trapped on overflow"):
            session.run({source: np.float16(6e4)})
        assert [session.get_tensor_data(weight).item() for weight in weights] == [33, 60032]
