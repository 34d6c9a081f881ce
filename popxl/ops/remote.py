"""Transfers to and from remote buffers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from popxl import dtypes, ops
from popxl._base.arguments import as_int
from popxl._ir import (
    Constant,
    Family,
    Graph,
    Op,
    RemoteBuffer,
    Tensor,
    TensorSpec,
    get_current_graph,
    mutation,
)
from popxl._ir.naming import its_operand
from popxl._ir.remote_buffer import MAX_ENTRIES, check_remote_buffer
from popxl._ir.tensor.base import as_constant
from popxl.errors import CoreError, RunError, ShapeError
from popxl.ops.checks import check_dtype, check_in_graph
from popxl.ops.composite import scalar
from popxl.ops.define import Result, op, statement
from popxl.ops.transfers import as_check, call_host
from popxl.utils import Array

__all__ = ["remote_code_load", "remote_load", "remote_load_", "remote_store"]

_OFFSET_DTYPES = frozenset({dtypes.int32, dtypes.uint32})


def _offset_tensor(offset: int | Tensor) -> Tensor:
    if isinstance(offset, Tensor):
        check_in_graph(get_current_graph(), offset=offset)
        check_dtype(offset, _OFFSET_DTYPES, "offset")
        if offset.nelms != 1:
            raise ShapeError(f"the offset must have one element, but has the shape {offset.shape}")
        return offset
    # The buffer may yet grow, so only the Session can tell whether a larger offset is inside it.
    number = as_int(offset, "an offset that is not a tensor")
    if not 0 <= number < MAX_ENTRIES:
        raise CoreError(f"the offset {number} is outside every remote buffer: entries count from 0")
    return as_constant(number, dtypes.uint32)


def _entry_spec(buffer: RemoteBuffer) -> TensorSpec:
    return TensorSpec(buffer.tensor_shape, buffer.tensor_dtype, buffer.meta_shape)


@op(family=Family.REMOTE_TRANSFER, channel="remote_buffer", colocated=False, exact=True)
def remote_load(remote_buffer: RemoteBuffer, offset: int | Tensor, name: str | None = None) -> Result:
    """A new tensor from this replica's entry `offset`, an int or a one-element int32 or uint32 tensor."""
    check_remote_buffer(remote_buffer)
    return Result(
        _entry_spec(remote_buffer), offset=_offset_tensor(offset), remote_buffer=remote_buffer, name=name
    )


@op(
    family=Family.REMOTE_TRANSFER,
    channel="remote_buffer",
    colocated=False,
    differentiable=False,
    exact=True,
    writes="t",
    checked_operands=("t",),
    named_after=its_operand,
)
def remote_load_(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> Result:
    """`remote_load` into `t`, which takes on the buffer's `meta_shape`. The result shares `t`'s storage."""
    check_remote_buffer(remote_buffer)
    remote_buffer.validate_tensor_matches_buffer(t)
    offset = _offset_tensor(offset)
    mutation.set_spec(t, _entry_spec(remote_buffer))
    return Result(t.spec, offset=offset, remote_buffer=remote_buffer)


@statement(family=Family.REMOTE_TRANSFER, effect=True, channel="remote_buffer", colocated=False)
def remote_store(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> Result:
    """Write `t` to this replica's entry `offset`. For a sharded buffer, `t` is the replica's shard."""
    check_remote_buffer(remote_buffer)
    remote_buffer.validate_tensor_matches_buffer(t)
    return Result(None, offset=_offset_tensor(offset), remote_buffer=remote_buffer)


# The kinds that move an entry. Their operands are `offset` and, except for `remote_load`, `t`.
ENTRY_TRANSFERS = frozenset({remote_load.kind, remote_load_.kind, remote_store.kind})


@statement(effect=True, channel="graph")
def remote_code_load(graph: Graph, destination: str) -> Result:
    """Load a graph's code onto the chip ahead of a call. `destination` is `"executable"`. No value changes."""
    if not isinstance(graph, Graph):
        raise TypeError(f"the code to load must be a Graph's, not {graph!r}")
    current = get_current_graph()
    if graph.ir is not current.ir:
        raise ValueError(f"{graph.title} belongs to {graph.ir}, not to {current.ir}")
    if graph is current:
        raise ValueError(f"{graph.title} cannot load its own code: load it in the graph that calls it")
    if destination != "executable":
        raise NotImplementedError(f'the only destination for code is "executable", not {destination!r}')
    return Result(None, graph=graph, destination=destination)


remote_code_load.expansion(lambda: None)


@statement(effect=True)
def check_offset(offset: Tensor, entries: int, transfer: str) -> Result:
    """End the run with an error that names `transfer`, unless the offset is below `entries`."""
    return Result(None, entries=entries, transfer=transfer)


def offset_refusal(entries: int, transfer: str) -> Callable[[int, Array], NoReturn]:
    """The handler for the host call that reports an offset outside its buffer."""

    @as_check
    def refuse(replica: int, value: Array) -> NoReturn:
        raise RunError(
            f"{transfer} got the offset {value.item()} on replica {replica}, "
            f"but its buffer's entries are 0 to {entries - 1}"
        )

    return refuse


@check_offset.expansion
def _(offset: Tensor, entries: int, transfer: str) -> None:
    # As unsigned, a negative offset lies beyond every entry.
    unsigned = offset if offset.dtype is dtypes.uint32 else ops.bitcast(offset, dtypes.uint32)
    is_outside = ops.greater_equal(unsigned, scalar(entries, unsigned))
    call_host(offset_refusal(entries, transfer), [offset], when=is_outside)


def constant_entry(op: Op) -> int | None:
    """The entry of a remote transfer, if that is known before the run."""
    offset = op.operands.get("offset")
    return int(offset.data.item()) if isinstance(offset, Constant) else None
