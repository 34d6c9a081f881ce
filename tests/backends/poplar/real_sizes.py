"""Whole models at their real sizes fit the double's tiles, and the IPU model agrees. Nothing is run.

pytest tests/backends/poplar/real_sizes.py -s
"""

import pytest

import popxl
from tests.backends.poplar.tile_report import TILE_BYTES, gpt2_decoding, language_model_training, tiles_of


@pytest.mark.parametrize("dtype", [popxl.float16, popxl.float32], ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("model", [gpt2_decoding, language_model_training])
def test_a_model_fits_and_the_ipu_model_agrees(sdk, tmp_path, model, dtype):
    ir = model(dtype)
    report, estimated = tiles_of(ir, tmp_path), [ipu.max_tile_bytes for ipu in popxl.estimate(ir).ipus]
    print(f"\nthe double: {report.fullest}, the IPU model: {estimated}")
    assert max(report.fullest) <= TILE_BYTES
    for found, expected in zip(report.fullest, estimated, strict=True):
        assert 0.5 <= found / expected <= 2
