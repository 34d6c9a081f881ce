import torch

import popxl
from popxl import ops
from tests.ops.table import NO_GRADIENT, OTHER_DTYPES, Case, Reject


def store_on(make_stream):
    return lambda op, t: op(make_stream(t), t)


def init_in_a_loop(op, t):
    def add_to_fresh_zeros(t):
        return ops.add_(op(t.shape, t.dtype), t)

    return ops.repeat(popxl.gcg().ir.create_graph(add_to_fresh_zeros, t), 3, t)


def there_and_back(op, t):
    with popxl.ipu(1):
        square = (moved := op(t, 1, 0)) * moved
    return op(square, 0)


def through_io_tiles(op, t):
    with popxl.io_tiles():
        moved = op(t)
    assert moved.tile_set == "io"
    return op(moved)


CASES = [
    # The harness itself loads every input and stores every result.
    Case(
        ops.host_store,
        torch.clone,
        [(3, 5)],
        call=lambda op, t: t,
        covers=[ops.host_load],
        also=OTHER_DTYPES,
        exact=True,
        replicas=2,
        rejects=[
            Reject(ValueError, call=store_on(lambda t: popxl.d2h_stream((15,), t.dtype))),
            Reject(ValueError, call=store_on(lambda t: popxl.d2h_stream(t.shape, popxl.int32))),
            Reject(TypeError, call=store_on(lambda t: popxl.h2d_stream(t.shape, t.dtype))),
            Reject(TypeError, call=lambda op, t: ops.host_load(popxl.d2h_stream(t.shape, t.dtype))),
        ],
    ),
    Case(
        ops.init,
        torch.zeros_like,
        [(3, 5)],
        call=lambda op, t, **kwargs: op(t.shape, t.dtype, **kwargs),
        also=OTHER_DTYPES,
        gradient=NO_GRADIENT,
        rejects=[Reject(ValueError, init_type="ones")],
    ),
    Case(
        ops.init,
        torch.zeros_like,
        [()],
        call=lambda op, t: op((), t.dtype, init_type="undef"),
        gradient=NO_GRADIENT,
    ),
    Case(ops.init, torch.clone, [(5,)], call=init_in_a_loop, name="zeroed_each_time"),
    Case(
        ops.ipu_copy,
        torch.square,
        [(3, 5)],
        call=there_and_back,
        rejects=[Reject(ValueError, call=lambda op, t: op(popxl.variable(1.0), 1))],
    ),
    Case(
        ops.ipu_copy,
        torch.clone,
        [(5,)],
        {"destination": 1, "source": 0},
        also=OTHER_DTYPES,
        exact=True,
        saves=0,
        twice=False,
    ),
    Case(ops.io_tile_copy, torch.clone, [(3, 5)], call=through_io_tiles, exact=True, saves=0),
]
