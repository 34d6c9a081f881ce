"""Untidy arrays of every width, too large for the pool of small constants, through every way in.

`tests/session/test_host_arrays.py` has small float32 data from other libraries.
"""

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.building import store

SHAPE = (2, 48, 50)  # the first axis is that of the replicas


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def unaligned(array):
    return np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1).reshape(array.shape)


def swapped(array):
    return array.astype(array.dtype.newbyteorder())


def field(array):
    records = np.zeros(array.shape, [("flag", np.uint8), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


class Subclass(np.ndarray):
    pass


MESSES = {
    "fortran": np.asfortranarray,
    "reversed": lambda array: array[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "broadcast": lambda array: np.broadcast_to(array[:, :1], array.shape),
    "read-only": read_only,
    "unaligned": unaligned,
    "byte-swapped": swapped,
    "a field of records": field,
    "a subclass": lambda array: array.view(Subclass),
    "everything": lambda array: unaligned(swapped(array.T)).T,
}


@pytest.mark.parametrize("mess", MESSES.values(), ids=MESSES)
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float16", "float64", "complex64"])
def test_every_way_in(mess, dtype):
    numbers = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 100, SHAPE)
    given = mess(numbers.astype(dtype))
    clean = np.array(given.tolist(), dtype)
    with popxl.Ir(2).main_graph as main:
        each = {"replica_grouping": main.ir.replica_grouping(group_size=1), "downcast": False}
        written = popxl.variable(np.zeros_like(clean), **each)
        source, buffer = (
            popxl.h2d_stream(SHAPE[1:], written.dtype),
            popxl.remote_buffer(SHAPE[1:], written.dtype),
        )
        popxl.remote_variable(given, buffer, **each)
        tensors = [written, popxl.variable(given, **each), ops.host_load(source), ops.remote_load(buffer, 0)]
        streams, constant = [store(t) for t in tensors], store(popxl.constant(given, downcast=False))
    with popxl.Session(main.ir) as session:
        session.write_variable_data(written, given)
        outputs = session.run({source: given})
    for result in (*(outputs[stream] for stream in streams), *outputs[constant]):
        np.testing.assert_array_equal(result, clean, strict=True)
    np.testing.assert_array_equal(given, clean)


@pytest.mark.parametrize("make", [popxl.variable, popxl.constant])
def test_later_changes_to_an_array_do_not_reach_the_program(ir, make):
    given = np.ones(SHAPE, np.float32)
    result = store(make(given))
    given[...] = 2
    with popxl.Session(ir) as session:
        assert (session.run()[result] == 1).all()
