import ml_dtypes
import numpy as np
import pytest
import torch

import popxl
from popxl.fp8_utils import host_fp8_mse_scale, host_fp8_mse_scale_pb
from popxl.fp8_utils import host_pow2scale_cast_from_fp8 as from_fp8
from popxl.fp8_utils import host_pow2scale_cast_to_fp8 as to_fp8

ORACLES = {popxl.float8_143: ml_dtypes.float8_e4m3fnuz, popxl.float8_152: ml_dtypes.float8_e5m2fnuz}
RANGES = {popxl.float8_143: (2.0**-10, 240.0), popxl.float8_152: (2.0**-17, 57344.0)}
CODES = np.arange(256, dtype=np.uint8)
HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)

both_formats = pytest.mark.parametrize("dtype", ORACLES, ids=lambda dtype: dtype.name)


def codes_of(*args, **kwargs):
    return to_fp8(*args, **kwargs).view(np.uint8).tolist()


@both_formats
@pytest.mark.parametrize("target", [popxl.float16, popxl.float32, popxl.float64])
@pytest.mark.parametrize("scale", [-32, -9, 0, 3, 31])
def test_every_code_decodes(dtype, target, scale):
    with np.errstate(over="ignore"):
        expected = (CODES.view(ORACLES[dtype]).astype(np.float64) * 2.0**scale).astype(target.as_numpy())
    np.testing.assert_array_equal(
        from_fp8(CODES.view(dtype.as_numpy()), target, scale), expected, strict=True
    )


@both_formats
@pytest.mark.parametrize("scale", [-32, -9, 0, 3, 31])
def test_every_float16_encodes(dtype, scale):
    with np.errstate(invalid="ignore"):
        expected = (HALVES.astype(np.float32) * np.float32(2.0**scale)).astype(ORACLES[dtype])
    np.testing.assert_array_equal(to_fp8(HALVES, dtype, scale).view(np.uint8), expected.view(np.uint8))


@both_formats
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_rounding_happens_once_and_ties_go_to_even(dtype, source):
    values = CODES[:128].view(ORACLES[dtype]).astype(source)
    ties, below = (values[:-1] + values[1:]) / 2, np.arange(127)
    assert codes_of(ties, dtype) == (below + below % 2).tolist()
    assert codes_of(np.nextafter(ties, source(0)), dtype) == below.tolist()
    assert codes_of(np.nextafter(ties, source(np.inf)), dtype) == (below + 1).tolist()


@both_formats
def test_the_ends_of_the_range(dtype):
    smallest, largest = RANGES[dtype]
    assert codes_of([1.0, smallest, largest, -largest, -0.0, -smallest / 2], dtype) == [
        0x40,
        1,
        0x7F,
        0xFF,
        0,
        0,
    ]
    beyond = [largest * 1.01, largest * 1.1, -1e308, np.inf, -np.inf, np.nan]
    assert codes_of(beyond, dtype) == [0x7F] + [0x80] * 5
    assert codes_of(beyond, dtype, nan_on_overflow=False) == [0x7F, 0x7F, 0xFF] + [0x80] * 3
    assert codes_of([1e308], dtype, 31, nan_on_overflow=False) == [0x7F]


@both_formats
@pytest.mark.parametrize(
    "data", [0.5, [[1.0, -2.0]], np.zeros((0, 3)), np.arange(6.0).reshape(2, 3).T, torch.tensor([1.5, 3.0])]
)
def test_a_round_trip_negates_the_scale(dtype, data):
    encoded = to_fp8(data, dtype, 4)
    assert encoded.dtype == dtype.as_numpy()
    np.testing.assert_array_equal(
        from_fp8(encoded, popxl.float64, -4), np.asarray(data).astype(float), strict=True
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda: to_fp8([1.0]),
        lambda: to_fp8([1.0], popxl.float16),
        lambda: to_fp8([1], popxl.float8_143),
        lambda: to_fp8([1.0], popxl.float8_143, 32),
        lambda: to_fp8([1.0], popxl.float8_143, -33),
        lambda: from_fp8([1.0], popxl.float32),
        lambda: from_fp8(CODES.view(popxl.utils.np_dtype_float8_143), popxl.int32),
        lambda: from_fp8(CODES.view(popxl.utils.np_dtype_float8_143), popxl.float32, 32),
        lambda: host_fp8_mse_scale(np.ones(2), popxl.float8_143),
        lambda: host_fp8_mse_scale(np.ones(2, np.float32), popxl.float16),
    ],
)
def test_other_dtypes_and_scales_are_refused(call):
    with pytest.raises(RuntimeError, match=r"test_fp8_utils\.py"):
        call()


@both_formats
@pytest.mark.parametrize("shift", [-20, 0, 7])
@pytest.mark.parametrize("margin", [0, 1, 4])
def test_the_scale_centres_the_data(dtype, shift, margin):
    smallest, largest = RANGES[dtype]
    data = np.float32([smallest * 2**margin, 0, -largest / 2**margin]) * np.float32(2.0**shift)
    assert host_fp8_mse_scale(data, dtype)[1] == host_fp8_mse_scale_pb(data, dtype) == -shift


@both_formats
@pytest.mark.parametrize("source", [np.float16, np.float32])
def test_the_estimate_is_near_the_least_true_error(dtype, source):
    data = np.random.default_rng(0).normal(0, 0.02, 20_000).astype(source)

    def error(scale):
        return np.mean((from_fp8(to_fp8(data, dtype, scale, False), popxl.float64, -scale) - data) ** 2)

    estimate, scale = host_fp8_mse_scale(data, dtype)
    assert error(scale) < 1.01 * min(map(error, range(-31, 32)))
    assert estimate == pytest.approx(error(scale), rel=0.3)


def test_the_scale_of_awkward_data():
    assert host_fp8_mse_scale(np.zeros(3, np.float32), popxl.float8_143) == (0, 0)
    assert host_fp8_mse_scale(np.float32([np.nan, np.inf]), popxl.float8_143) == (0, 0)
    assert host_fp8_mse_scale_pb(np.float32([2**-9, 255]), popxl.float8_143) == -1  # 255 rounds past 240
