import ml_dtypes
import numpy as np
import pytest
import torch

import popxl
from popxl import ops
from popxl.utils import to_numpy

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class OnlyArrayMethod:
    """As a JAX array is."""

    def __init__(self, array):
        self._array = array

    def __array__(self, dtype=None, copy=None):
        return self._array


def unaligned(array):
    return np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1).reshape(array.shape)


SOURCES = {
    "fortran": lambda: np.asfortranarray(VALUES),
    "strided": lambda: np.repeat(VALUES[::-1], 2, axis=1)[::-1, ::2],
    "read-only": lambda: np.frombuffer(VALUES.tobytes(), np.float32).reshape(2, 3),
    "unaligned": lambda: unaligned(VALUES),
    "byte-swapped": lambda: VALUES.astype(VALUES.dtype.newbyteorder()),
    "lists": VALUES.tolist,
    "arrays": lambda: list(VALUES),
    "tensors": lambda: [torch.tensor(row, requires_grad=True) for row in VALUES],
    "torch": lambda: torch.tensor(VALUES.T.copy(), requires_grad=True).T,
    "torch sparse": lambda: torch.tensor(VALUES).to_sparse(),
    "ml_dtypes e5m2": lambda: VALUES.astype(ml_dtypes.float8_e5m2),
    "dlpack": lambda: OnlyDLPack(VALUES),
    "__array__": lambda: OnlyArrayMethod(VALUES),
}
every_source = pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)


@every_source
@pytest.mark.parametrize("copy", [False, True])
def test_any_host_data_becomes_a_clean_array(make, copy):
    array = to_numpy(make(), copy=copy)
    np.testing.assert_array_equal(array, VALUES, strict=True)
    assert type(array) is np.ndarray and array.flags.c_contiguous and array.flags.aligned


@every_source
def test_every_way_into_a_program_takes_any_host_data(make):
    ir = popxl.Ir()
    with ir.main_graph:
        written = popxl.variable(np.zeros_like(VALUES))
        source, result = popxl.h2d_stream((2, 3), popxl.float32), popxl.d2h_stream((2, 3), popxl.float32)
        total = popxl.variable(make()) + popxl.constant(make()) + ops.host_load(source) + written
        ops.host_store(result, make() + (total + make()))
    with popxl.Session(ir) as session:
        session.write_variable_data(written, make())
        np.testing.assert_array_equal(session.run({source: make()})[result], 6 * VALUES)


def test_iterables_and_object_arrays():
    for data in (range(3), iter([0, 1, 2]), {0: 0, 1: 1, 2: 2}.values(), np.arange(3).astype(object)):
        np.testing.assert_array_equal(to_numpy(data), np.int32([0, 1, 2]), strict=True)
    assert to_numpy([iter([1]), iter([2])]).tolist() == [[1], [2]]
    assert to_numpy([[], []]).shape == (2, 0)


@pytest.mark.parametrize(
    ("data", "narrow", "wide"),
    [
        (1.5, "float32", "float64"),
        (3, "int32", "int64"),
        (np.uint64(3), "uint32", "uint64"),
        (torch.tensor(3), "int32", "int64"),
        (True, "bool", "bool"),
        (1j, "complex128", "complex128"),
        (np.float16(2), "float16", "float16"),
    ],
)
def test_downcasting_keeps_rank_zero(data, narrow, wide):
    assert (to_numpy(data).dtype, to_numpy(data, downcast=False).dtype) == (narrow, wide)
    assert type(to_numpy(data)) is np.ndarray and to_numpy(data).shape == ()


@pytest.mark.parametrize(
    ("data", "dtype", "expected"),
    [
        (0.1, popxl.float64, 0.1),
        (-2.0, popxl.int32, -2),
        ([127, -128], popxl.int8, [127, -128]),
        (2**70, popxl.float32, 2.0**70),
        ([1, 2**63 + 1], popxl.uint64, [1, 2**63 + 1]),
        (np.array([1.5], ml_dtypes.float8_e4m3fnuz), popxl.float16, [1.5]),
    ],
)
def test_an_explicit_dtype_wins(data, dtype, expected):
    array = to_numpy(data, dtype)
    assert (array.tolist(), array.dtype) == (expected, dtype.as_numpy())


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy, OnlyDLPack])
def test_memory_is_shared_only_on_request(wrap):
    assert np.shares_memory(to_numpy(wrap(VALUES), copy=False), VALUES)
    assert not np.shares_memory(to_numpy(wrap(VALUES)), VALUES)
    assert not np.shares_memory(to_numpy(wrap(VALUES), popxl.int32, copy=False), VALUES)


def endless():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (None, TypeError, "not None"),
        ([1.0, None], TypeError, "not None"),
        ("12", TypeError, "not a str"),
        ([["1"]], TypeError, "not a str"),
        (np.array(["1"]), TypeError, "not strings"),
        ({1: 2}, TypeError, "not a dict"),
        (np.zeros(2, "i4,i4"), TypeError, "must be numbers"),
        ([[1, 2], [3]], ValueError, r"ragged.*\(2,\) and \(1,\)"),
        (endless(), ValueError, "nested"),
        (2**70, ValueError, "64 bits"),
    ],
)
def test_bad_data_is_named(data, error, message):
    with pytest.raises(error, match=rf"(?s){message}.*test_to_numpy\.py"):
        to_numpy(data)


def test_floats_are_converted_to_float8():
    def codes(data, **options):
        return to_numpy(data, popxl.float8_143, **options).view(np.uint8).tolist()

    assert codes(1.0) == 0x40
    assert codes(np.float16([0.5, 1000]), log2_scale=1) == [0x40, 0x80]
    assert codes([1000.0], nan_on_overflow=False) == [0x7F]


@pytest.mark.parametrize(
    "data",
    [
        np.uint8([0x40, 0x48]).view(popxl.utils.np_dtype_float8_143),
        np.array([1, 2], ml_dtypes.float8_e4m3fnuz),
        list(np.array([1, 2], ml_dtypes.float8_e4m3fnuz)),
        torch.tensor([1.0, 2.0]).to(torch.float8_e4m3fnuz),
    ],
)
def test_float8_data_is_kept_unscaled(data):
    for array in (to_numpy(data), to_numpy(data, popxl.float8_143, log2_scale=3)):
        assert array.dtype == popxl.float8_143.as_numpy()
        assert array.view(np.uint8).tolist() == [0x40, 0x48]
    with pytest.raises(TypeError, match="not float8_143"):
        to_numpy(data, popxl.float8_152)


@pytest.mark.parametrize("data", [1, [1, 2], True, np.uint8([1]), 1j])
def test_only_floats_become_float8(data):
    with pytest.raises(TypeError, match="float8_143"):
        to_numpy(data, popxl.float8_143)


@pytest.mark.parametrize("dtype", [None, popxl.float32])
@pytest.mark.parametrize("option", [{"log2_scale": 0}, {"nan_on_overflow": False}])
def test_float8_options_need_a_float8_dtype(dtype, option):
    with pytest.raises(RuntimeError, match="float8"):
        to_numpy(1.0, dtype, **option)


def test_a_memmap_is_used_as_it_is(tmp_path):
    mapped = np.memmap(tmp_path / "data", np.float32, "w+", shape=(2, 3))
    assert to_numpy(mapped, copy=False) is to_numpy(mapped, popxl.float32, copy=False) is mapped
    assert type(to_numpy(mapped)) is np.ndarray and not np.shares_memory(to_numpy(mapped), mapped)
    with pytest.raises(ValueError, match="not float16"):
        to_numpy(mapped, popxl.float16)


@pytest.mark.parametrize(
    "layout",
    [
        {"dtype": "float64"},
        {"dtype": "int64"},
        {"dtype": "uint64"},
        {"dtype": np.dtype("float32").newbyteorder()},
        {"dtype": "float32", "order": "F"},
        {"dtype": "float32", "offset": 1},
    ],
)
def test_a_memmap_that_needs_converting_is_refused(tmp_path, layout):
    with pytest.raises(ValueError, match="memmap"):
        to_numpy(np.memmap(tmp_path / "data", mode="w+", shape=(2, 3), **layout), downcast=False)
