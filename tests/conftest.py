import gc
import os
from collections import Counter

import numpy as np
import pytest

import popxl

if os.environ.get("POPXL_TEST_IPUS") != "1":
    os.environ.pop("POPLAR_SDK_ENABLED", None)  # only `make test-ipu` may take a developer's IPUs
    os.environ.pop("POPXL_POPLAR_TARGET", None)

# For the workers and what they start. OpenBLAS's idle threads spin, on cores that other workers need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules and tests are a million objects that stay, which the cycle collector need never scan."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """One worker takes a whole file, so that its fixtures are made once. Those of a few long tests are shared."""
    if hasattr(config, "workerinput"):
        counts = Counter(item.path for item in items)
        for item in items:
            if counts[item.path] >= 5 and not item.get_closest_marker("xdist_group"):
                item.add_marker(pytest.mark.xdist_group(item.module.__name__))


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
