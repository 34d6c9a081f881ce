"""Helpers for testing programs, under any test runner. A failed check raises an AssertionError that explains it."""

from popxl.testing.dtype_lists import get_all_dtypes, get_all_int_dtypes
from popxl.testing.fitting import assert_fits
from popxl.testing.gradients import check_grads
from popxl.testing.running import evaluate

__all__ = ["assert_fits", "check_grads", "evaluate", "get_all_dtypes", "get_all_int_dtypes"]
