import pytest

import popxl


@pytest.fixture
def ir():
    """A new Ir, with its main graph current."""
    with popxl.Ir().main_graph as main:
        yield main.ir


@pytest.fixture
def ordered_ir(ir):
    """As `ir`, inside `in_sequence`."""
    with popxl.in_sequence():
        yield ir
