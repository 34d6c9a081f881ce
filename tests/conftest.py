import os

import numpy as np
import pytest

import popxl

if os.environ.get("POPXL_TEST_IPUS") != "1":
    os.environ.pop("POPLAR_SDK_ENABLED", None)  # only `make test-ipu` may take a developer's IPUs
    os.environ.pop("POPXL_POPLAR_TARGET", None)


@pytest.fixture(autouse=True)
def rewind_module_rng(request):
    """A test's data must not depend on which tests its worker ran before it."""
    for rng in vars(request.module).values():
        if isinstance(rng, np.random.Generator):
            rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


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
