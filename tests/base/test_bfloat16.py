"""bfloat16 on the host: conversions, and every way into and out of a program."""

import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import popxl
from popxl import fp8_utils, ops
from popxl.utils import to_numpy
from tests.base.test_to_numpy import OnlyArrayMethod, unaligned

BITS = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
EVERY_VALUE = BITS.view(bfloat16)
VALUES = np.array([[1, -2.5, 0.5], [3, 0, 96]], bfloat16)


def as_tensor(array):
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


def assert_bits(array, bits=BITS):
    assert array.dtype == bfloat16
    np.testing.assert_array_equal(array.view(np.uint16), bits, strict=True)


SOURCES = {
    "array": lambda: EVERY_VALUE,
    "fortran": lambda: np.asfortranarray(EVERY_VALUE),
    "unaligned": lambda: unaligned(EVERY_VALUE),
    "rows": lambda: list(EVERY_VALUE),
    "__array__": lambda: OnlyArrayMethod(EVERY_VALUE),
    "torch": lambda: as_tensor(EVERY_VALUE.T.copy()).requires_grad_().T,
    "torch rows": lambda: list(as_tensor(EVERY_VALUE)),
    "pickled": lambda: pickle.loads(pickle.dumps(EVERY_VALUE)),
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_every_way_through_a_program_keeps_every_bit(make):
    ir = popxl.Ir()
    with ir.main_graph:
        source, written = popxl.h2d_stream(BITS.shape, "bfloat16"), popxl.variable(np.zeros_like(EVERY_VALUE))
        deferred = popxl.variable(popxl.DeferredData(BITS.shape, popxl.bfloat16, make))
        buffer = popxl.remote_buffer(BITS.shape, popxl.bfloat16)
        stored = [popxl.variable(make()), popxl.constant(make()), written, deferred]
        for t in (*stored, ops.host_load(source), ops.remote_load(buffer, 0)):
            ops.host_store(popxl.d2h_stream(t.shape, t.dtype), t)
        stored.append(popxl.remote_variable(make(), buffer))
    with popxl.Session(ir) as session:
        session.write_variable_data(written, make())
        outputs = session.run({source: make()})
        session.weights_to_host()
    for array in (*outputs.values(), *session.get_tensors_data(stored).values()):
        assert_bits(array)


def test_mapped_sharded_and_grouped_variables(tmp_path):
    mapped = np.memmap(tmp_path / "w", bfloat16, "w+", shape=BITS.shape)
    ir = popxl.Ir(replication=2)
    with ir.main_graph, popxl.in_sequence():
        in_file = popxl.variable(mapped)
        sharded, shard = popxl.replica_sharded_variable(EVERY_VALUE)
        ops.var_updates.copy_var_update_(in_file, ops.collectives.replicated_all_gather(shard))
        pair = np.stack([EVERY_VALUE, EVERY_VALUE.T])
        grouped = popxl.variable(pair, replica_grouping=ir.replica_grouping(group_size=1))
        ops.host_store(popxl.d2h_stream(BITS.shape, popxl.bfloat16), grouped)
    with popxl.Session(ir) as session:
        (output,) = session.run().values()
        session.weights_to_host()
    assert (tmp_path / "w").read_bytes() == BITS.tobytes()
    assert_bits(session.get_tensor_data(sharded))
    for array in (output, session.get_tensor_data(grouped)):
        assert_bits(array, np.stack([BITS, BITS.T]))


def test_float32_streams_and_variables_take_it_but_it_takes_no_other_float():
    ir = popxl.Ir()
    with ir.main_graph:
        wide, narrow = (popxl.h2d_stream((2, 3), dtype) for dtype in (popxl.float32, popxl.bfloat16))
        w, scalar = popxl.variable(np.zeros((2, 3), np.float32)), popxl.variable(bfloat16(0))
        for t in (ops.host_load(wide) + w, ops.host_load(narrow)):
            ops.host_store(popxl.d2h_stream(t.shape, t.dtype), t)
    with popxl.Session(ir, synthetic_data="random") as session:
        session.write_variables_data({w: VALUES, scalar: 1.5})
        total, noise = session.run({wide: VALUES}).values()
        assert total.tolist() == (2 * VALUES).tolist() and session.get_tensor_data(scalar) == 1.5
        assert noise.dtype == bfloat16 and len(set(noise.flat)) == 6
        with pytest.raises(popxl.errors.RunError, match="carries bfloat16, but its array is float16"):
            session.run({narrow: VALUES.astype(np.float16)})
        with pytest.raises(TypeError, match="is bfloat16, but its data is float32"):
            session.write_variable_data(scalar, np.zeros((), np.float32))


@pytest.mark.parametrize("wrap", [np.asarray, as_tensor])
def test_memory_is_shared_only_on_request(wrap):
    assert np.shares_memory(to_numpy(wrap(VALUES), copy=False), VALUES)
    assert not np.shares_memory(to_numpy(wrap(VALUES)), VALUES)


def nearest(number):
    """In exact arithmetic, with ties to even."""
    unit = Fraction(2) ** max(math.frexp(number)[1] - 8, -133)
    return float(round(Fraction(number) / unit) * unit)


@pytest.mark.filterwarnings("ignore:.* becomes .* in bfloat16")
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int32", "int64", "uint64"])
def test_values_beside_a_tie_are_rounded_once(dtype):
    if "int" in dtype:
        ties = np.arange(257, 512, 2, dtype) << (np.iinfo(dtype).bits - 10)
        data = np.concatenate([ties - 1, ties, ties + 1])
    else:
        scales = [1, -4] if dtype == "float16" else [1, -(2.0**90), 2.0**-134, 2.0**-140]
        ties = np.outer(scales, np.arange(1, 512, 2)).astype(dtype).ravel()
        data = np.concatenate([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    expected = [nearest(number) for number in data.tolist()]
    assert to_numpy(data, popxl.bfloat16).astype(float).tolist() == expected
    assert float(to_numpy(data.tolist()[-1], popxl.bfloat16)) == expected[-1]


@pytest.mark.parametrize("dtype", popxl.testing.get_all_dtypes(), ids=str)
def test_to_and_from_every_dtype(dtype):
    whole = np.abs(VALUES[1])
    converted = to_numpy(whole, dtype)
    assert converted.tobytes() == to_numpy([3.0, 0.0, 96.0], dtype).tobytes()
    assert_bits(
        to_numpy(converted.real if dtype.is_complex else converted, "bfloat16"), whole.view(np.uint16)
    )


@pytest.mark.parametrize(
    ("data", "dtype", "message"),
    [
        (3.4e38, "bfloat16", r"3.4e\+38 becomes inf in bfloat16"),
        (1e-45, "bfloat16", "1e-45 becomes 0.0 in bfloat16"),
        (np.int32([1, 257]), "bfloat16", r"257 \(at position \(1,\)\) becomes 256.0"),
        (np.array([2.0**17], bfloat16), "float16", "becomes inf in float16"),
        (bfloat16(2.0**-30), "float16", "becomes 0.0 in float16"),
    ],
)
def test_a_lost_value_gives_a_warning(data, dtype, message):
    with pytest.warns(RuntimeWarning, match=message):
        to_numpy(data, dtype)


@pytest.mark.parametrize("value", [0.5, math.nan, 2.0**63])
def test_what_an_integer_cannot_hold_is_refused(value):
    with pytest.raises(ValueError, match="int64 cannot hold"):
        to_numpy(np.array([value], bfloat16), popxl.int64)


def test_a_list_that_mixes_it_with_other_types_loses_nothing():
    for other in (1001, np.float16(1001), torch.tensor(1001)):
        assert to_numpy([as_tensor(VALUES)[0, 1], other]).tolist() == [-2.5, 1001]


def test_float8_helpers_treat_it_as_float32():
    wide = VALUES.astype(np.float32)
    assert fp8_utils.host_fp8_mse_scale(VALUES, "float8_143") == fp8_utils.host_fp8_mse_scale(
        wide, "float8_143"
    )
    narrow = fp8_utils.host_pow2scale_cast_to_fp8(VALUES, popxl.float8_143, -1)
    assert_bits(fp8_utils.host_pow2scale_cast_from_fp8(narrow, popxl.bfloat16, 1), VALUES.view(np.uint16))
