import faulthandler
import sys

import _popxl_engine
import pytest

from tests.robustness.programs import PATIENCE


@pytest.fixture(autouse=True)
def several_threads_and_no_hang():
    """The pool has workers even on one core, and a hang ends the process with every thread's stack."""
    before = _popxl_engine.thread_count()
    _popxl_engine.set_thread_count(2)
    faulthandler.dump_traceback_later(PATIENCE, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()
    _popxl_engine.set_thread_count(before)
