import os

import pytest

import popxl

if os.environ.get("POPXL_TEST_IPUS") != "1":
    os.environ.pop("POPLAR_SDK_ENABLED", None)  # only `make test-ipu` may take a developer's IPUs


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
