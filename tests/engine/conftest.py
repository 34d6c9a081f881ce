import _popxl_engine
import pytest


@pytest.fixture(params=_popxl_engine.supported_isas())
def isa(request):
    """Runs a test once for each instruction set that this processor has."""
    before = _popxl_engine.active_isa()
    _popxl_engine.set_active_isa(request.param)
    yield request.param
    _popxl_engine.set_active_isa(before)


@pytest.fixture
def set_threads():
    before = _popxl_engine.thread_count()
    yield _popxl_engine.set_thread_count
    _popxl_engine.set_thread_count(before)
