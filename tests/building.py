"""Shorthands for tests that build a program by hand."""

import contextlib

import numpy as np
import pytest

import popxl
from popxl import ops
from popxl.backends import CpuBackend, ReferenceBackend


def spec(*shape, dtype=popxl.float32):
    return popxl.TensorSpec(shape, dtype)


def floats(*values):
    """A float32 variable for each value."""
    return [popxl.variable(value, popxl.float32) for value in values]


def kinds(graph):
    return [op.kind for op in graph.ops]


def names(items):
    return [item.name for item in items]


def store(t):
    """Send a tensor to the host on a new stream, and return the stream."""
    stream = popxl.d2h_stream(t.shape, t.dtype)
    ops.host_store(stream, t)
    return stream


def values(*tensors):
    """What tensors of the main graph hold at the end of one run, as lists. The back ends must agree."""
    streams, results = [store(t) for t in tensors], []
    for backend in (CpuBackend(), ReferenceBackend()):
        options = popxl.CompilationOptions(backend=backend, verify_passes=True)
        with popxl.Session(popxl.gir(), weights_to_host_on_exit=False, options=options) as session:
            outputs = session.run()
        results.append([outputs[stream] for stream in streams])
    for engine, reference in zip(*results, strict=True):
        np.testing.assert_allclose(engine, reference, rtol=1e-4, atol=1e-5)
    return [array.tolist() for array in results[0]]


@contextlib.contextmanager
def refused(error, match=None):
    """As `pytest.raises`, for an error that must also name a line of the test."""
    with pytest.raises(error, match=match) as caught:
        yield caught
    assert f"{caught.traceback[1].path}:" in str(caught.value)


def numbered(*shape):
    """float32 data that counts from 0."""
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
