"""Small programs and helpers that the robustness tests share."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import threading
from typing import NamedTuple

import numpy as np
import pytest

import popxl
from popxl import ops
from tests.building import store

FOREVER = 2**62
PATIENCE = 300  # seconds, after which a test takes something to have hung

unsanitized = pytest.mark.skipif(
    "POPXL_TEST_SANITIZER" in os.environ, reason="a sanitizer replaces the allocator and reserves terabytes"
)


class Counter(NamedTuple):
    """Each run adds 1 to `count`, and returns the new count and `source @ weights`."""

    session: popxl.Session
    count: popxl.Tensor
    source: popxl.HostToDeviceStream
    counted: popxl.DeviceToHostStream
    product: popxl.DeviceToHostStream
    weights: np.ndarray

    def run(self, seed=0):
        """Check the product, and return the count."""
        x = np.random.default_rng(seed).integers(-4, 5, self.source.shape).astype(np.float32)
        outputs = self.session.run({self.source: x})
        np.testing.assert_array_equal(outputs[self.product], np.einsum("ij,jk", x, self.weights))
        return int(outputs[self.counted])


def counter(size=128, seed=0):
    """At the default size, the product is shared among the pool's threads."""
    weights = np.random.default_rng(seed).integers(-4, 5, (size, size)).astype(np.float32)
    with popxl.Ir().main_graph as main:
        count, source = popxl.variable(0), popxl.h2d_stream((size, size), popxl.float32)
        streams = (
            store(ops.add_(count, popxl.constant(1))),
            store(ops.host_load(source) @ popxl.variable(weights)),
        )
    return Counter(popxl.Session(main.ir), count, source, *streams, weights)


def optional_work(work, replicas=1):
    """A Session, and a function that runs it and returns `work(one)` if asked to, and otherwise `one + 1`."""
    with popxl.Ir(replicas).main_graph as main:
        wanted, one = popxl.h2d_stream((), popxl.bool), popxl.variable(1.0)
        branches = [main.ir.create_graph(branch, one) for branch in (work, lambda one: one + 1)]
        result = store(ops.conditional(ops.host_load(wanted), *branches, [one], [one])[0])
    session = popxl.Session(main.ir)
    return session, lambda works: session.run({wanted: np.full(replicas, works).squeeze()})[result]


def endless(one, step=lambda x: x + 1):
    return ops.repeat(popxl.gir().create_graph(step, one), FOREVER, one)[0]


@contextlib.contextmanager
def ctrl_c(after=0.05):
    """Send this process a real SIGINT during the block, which must end with KeyboardInterrupt."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(after, os.kill, [os.getpid(), signal.SIGINT])
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGINT, before)


def in_new_python(code):
    """What a script prints. It must exit cleanly."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, cwd=root)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
