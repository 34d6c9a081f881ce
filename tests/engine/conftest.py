import pytest

from popxl import _engine


@pytest.fixture(params=_engine.supported_isas())
def isa(request):
    """Runs a test once for each instruction set that this processor has."""
    before = _engine.active_isa()
    _engine.set_active_isa(request.param)
    yield request.param
    _engine.set_active_isa(before)


@pytest.fixture
def set_threads():
    before = _engine.thread_count()
    yield _engine.set_thread_count
    _engine.set_thread_count(before)
