import torch

import popxl
from popxl import ops
from popxl.errors import CoreError
from tests.ops.table import NO_GRADIENT, OTHER_DTYPES, Case, Input, Reject, between, given


def buffer_for(t, entries=3):
    return popxl.remote_buffer(t.shape, t.dtype, entries)


def store_then_load(op, t, offset=1):
    buffer = buffer_for(t)
    ops.remote_store(buffer, offset, t)
    return op(buffer, offset), op(buffer, 2)


def rows_then_pick(op, table, offset):
    """Each row goes to its own entry, and the offset picks one."""
    buffer = buffer_for(table[0], table.shape[0])
    for entry in range(table.shape[0]):
        ops.remote_store(buffer, entry, table[entry])
    return op(buffer, offset)


def store_at(op, t, offset):
    buffer = buffer_for(t)
    op(buffer, offset, t)
    return ops.concat([ops.remote_load(buffer, entry).reshape((1, *t.shape)) for entry in range(3)])


def one_hot_rows(t, offset):
    return (torch.arange(3) == offset[:, None])[..., None] * t[:, None]


def load_over(op, t, value, offset=1):
    buffer = buffer_for(t)
    ops.remote_store(buffer, offset, value)
    return op(buffer, offset, t)


def load_code_and_call(op, t, destination="executable"):
    graph = popxl.gir().create_graph(lambda t: t * t, t)
    op(graph, destination)
    return ops.call(graph, t)


def with_zeros(t, *_):
    return t.clone(), torch.zeros_like(t)


MOVES = {"exact": True, "gradient": NO_GRADIENT}
MISFITS = [
    Reject(ValueError, call=lambda op, t, *_: op(popxl.remote_buffer((t.nelms, 2), t.dtype), 0, t)),
    Reject(ValueError, call=lambda op, t, *_: op(popxl.remote_buffer(t.shape, popxl.int32), 0, t)),
    Reject(TypeError, call=lambda op, t, *_: op(t, 0, t)),
]

CASES = [
    Case(
        ops.remote_load,
        with_zeros,
        [(3, 5)],
        call=store_then_load,
        also=OTHER_DTYPES,
        rejects=[
            Reject(CoreError, offset=-1),
            Reject(TypeError, offset=0.5),
            Reject(CoreError, call=lambda op, t: op(buffer_for(t), popxl.constant(1.0))),
            Reject(CoreError, call=lambda op, t: op(buffer_for(t), popxl.constant([0, 1]))),
            Reject(TypeError, call=lambda op, t: op(None, 0)),
        ],
        **MOVES,
    ),
    Case(ops.remote_load, with_zeros, [(), given([1], "uint32")], call=store_then_load, **MOVES),
    Case(ops.remote_load, with_zeros, [(0, 2), given(0, "int32")], call=store_then_load, **MOVES),
    Case(
        ops.remote_load,
        lambda table, offset: table[torch.arange(4), offset],
        [(3, 2, 5), Input((), between(0, 3), "int32")],
        call=rows_then_pick,
        also=OTHER_DTYPES,
        replicas=4,
        **MOVES,
    ),
    Case(
        ops.remote_store,
        lambda t, offset: one_hot_rows(t, offset) + 0,
        [(67,), Input((), between(0, 3), "uint32")],
        call=store_at,
        replicas=4,
        rejects=MISFITS,
        **MOVES,
    ),
    Case(
        ops.remote_load_,
        lambda t, value: value.clone(),
        [(3, 5), (3, 5)],
        call=load_over,
        in_place=ops.remote_load_,
        rejects=MISFITS,
        exact=True,
    ),
    Case(
        ops.remote_load_,
        lambda t, value, offset: value.clone(),
        [(3, 5), (3, 5), given(2, "int32")],
        call=load_over,
        in_place=ops.remote_load_,
        exact=True,
    ),
    Case(
        ops.remote_code_load,
        torch.square,
        [(5,)],
        call=load_code_and_call,
        rejects=[
            Reject(NotImplementedError, destination="buffer"),
            Reject(ValueError, call=lambda op, t: op(popxl.gcg(), "executable")),
            Reject(ValueError, call=lambda op, t: op(popxl.Ir().main_graph, "executable")),
            Reject(TypeError, call=lambda op, t: op(t, "executable")),
        ],
    ),
]
