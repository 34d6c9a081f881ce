import subprocess
import sys

import pytest
import torch

from popxl.dtype_sets import FLOATS, largest_finite


@pytest.mark.parametrize("dtype", sorted(FLOATS, key=str), ids=str)
def test_the_largest_finite_value_is_pytorchs(dtype):
    assert largest_finite(dtype) == torch.finfo(dtype.as_torch()).max


def test_numpys_own_floats_need_no_slow_import():
    script = (
        "import sys, popxl; popxl.dtype_sets.largest_finite(popxl.float16); print('ml_dtypes' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
