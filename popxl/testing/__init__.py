"""Helpers for testing programs, under any test runner. A failed check raises an AssertionError that explains it."""

from popxl.testing.comparing import Variant, assert_same
from popxl.testing.dtype_lists import get_all_dtypes, get_all_int_dtypes
from popxl.testing.fitting import assert_fits
from popxl.testing.gradients import check_grads
from popxl.testing.running import evaluate

__all__ = [
    "Variant",
    "assert_fits",
    "assert_same",
    "check_grads",
    "evaluate",
    "get_all_dtypes",
    "get_all_int_dtypes",
]
