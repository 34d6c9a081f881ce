"""Writes that autodiff can leave alone, because nothing that it differentiates sees them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from popxl._ir import Tensor
from popxl._ir.graph import storage_of, tagging

_TAG = "bookkeeping"


@contextmanager
def bookkeeping() -> Iterator[None]:
    """Let the block's ops write in place, though their graph is differentiated.

    It is for counters and running averages in by-reference inputs. The block may read anything, but only such
    blocks may use what it writes or computes. Callers can pass those inputs by reference and be differentiated too.
    """
    with tagging(_TAG):
        yield


def is_bookkeeping_only(written: Tensor) -> bool:
    """Whether only bookkeeping uses this tensor's storage, here and in the graphs that it is passed to."""
    reached = list(storage_of([written]))
    seen = set(reached)
    for t in reached:
        if t in t.graph.outputs:
            return False
        for op in t.consumers:
            if op.tag(_TAG):
                onward = op.outputs
            else:
                bindings = (zip(callee.inputs, given, strict=True) for callee, given in op.sites)
                onward = tuple(inner for pairs in bindings for inner, outer in pairs if outer is t)
                if not onward:
                    return False
            reached.extend(later for later in onward if later not in seen)
            seen.update(onward)
    return True
