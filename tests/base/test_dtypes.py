import copy
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import popxl
from popxl.testing import get_all_dtypes, get_all_int_dtypes
from tests.building import names

SIGNED = ["int8", "int16", "int32", "int64"]
UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float8_143", "float8_152", "float16", "bfloat16", "float32", "float64"]
COMPLEX = ["complex64", "complex128"]
NAMES = ["bool", *SIGNED, *UNSIGNED, *FLOATS, *COMPLEX]


@pytest.mark.parametrize("name", NAMES)
def test_a_dtype_is_a_singleton_with_flags(name):
    dtype = getattr(popxl, name)
    assert (dtype.name, repr(dtype)) == (name, f"popxl.dtypes.{name}")
    assert dtype is popxl.dtype.from_name(name) is copy.deepcopy(dtype) is pickle.loads(pickle.dumps(dtype))
    assert dtype.is_int == (name in SIGNED + UNSIGNED)
    assert dtype.is_floating_point == (name in FLOATS)
    assert dtype.is_complex == (name in COMPLEX)
    assert dtype.is_signed == (name in SIGNED + FLOATS + COMPLEX)


@pytest.mark.parametrize("name", NAMES)
def test_numpy_and_torch_equivalents(name):
    dtype = getattr(popxl, name)
    numpy = np.dtype([(name, "u1")] if "float8" in name else name)
    assert isinstance(dtype.as_numpy(), np.dtype) and dtype.as_numpy() == numpy
    assert {popxl.dtype.as_dtype(x) for x in (dtype, name, numpy, np.zeros(1, numpy))} == {dtype}
    if name in UNSIGNED[1:] or "float8" in name:
        with pytest.raises(TypeError):
            dtype.as_torch()
    else:
        assert dtype.as_torch() is getattr(torch, name)
        assert popxl.dtype.as_dtype(dtype.as_torch()) is dtype


def test_as_torch_needs_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError):
        popxl.float32.as_torch()
    assert popxl.utils.to_numpy([1.0]).dtype == np.float32


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (bool, "bool"),
        (float, "float32"),
        (int, "int64"),
        (np.float64, "float64"),
        ("<i2", "int16"),
        (">f4", "float32"),
        (torch.zeros(1, dtype=torch.int64), "int64"),
        (torch.float8_e5m2fnuz, "float8_152"),
        (ml_dtypes.float8_e4m3fnuz, "float8_143"),
    ],
)
def test_other_spellings(value, name):
    assert popxl.dtype.as_dtype(value).name == name


@pytest.mark.parametrize("value", [None, 3, "tensor", "3,,(", str, object, torch.complex32, np.dtype("U1")])
def test_what_is_no_dtype(value):
    with pytest.raises(ValueError, match="no dtype"):
        popxl.dtype.as_dtype(value)


def test_aliases_are_not_names():
    assert names([popxl.half, popxl.float, popxl.double]) == ["float16", "float32", "float64"]
    with pytest.raises(ValueError, match="half"):
        popxl.dtype.from_name("half")
    with pytest.raises(TypeError):
        popxl.dtype()


def test_lists_of_dtypes():
    assert names(get_all_dtypes(include_bfloat16=True)) == NAMES[1:]
    assert names(get_all_dtypes()) == [name for name in NAMES[1:] if name != "bfloat16"]
    assert names(get_all_int_dtypes()) == SIGNED + UNSIGNED
    assert names(get_all_int_dtypes(include_signed=False)) == UNSIGNED
    assert names(get_all_int_dtypes(include_unsigned=False)) == SIGNED


def test_a_bare_import_converts_to_float8_without_heavy_packages():
    script = (
        "import sys, popxl; popxl.fp8_utils.host_pow2scale_cast_to_fp8([1.0], popxl.float8_143);"
        "assert not {'torch', 'ml_dtypes'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
