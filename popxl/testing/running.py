"""Runs a function of tensors on arrays."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from popxl import dtypes, ops
from popxl._base.arguments import signature_of
from popxl._base.hints import not_a_tensor
from popxl._base.host_data import as_array
from popxl._ir import Context, DeviceToHostStream, HostToDeviceStream, Ir, ReplacedContext, Tensor
from popxl._ir.context import in_sequence
from popxl._ir.streams import d2h_stream, h2d_stream
from popxl._ir.tracing import Module, base_name
from popxl.compiler import CompilationOptions
from popxl.editing.cloning import beside
from popxl.session import Session
from popxl.session.devices import DeviceInfo
from popxl.utils import Array, to_numpy


class Built(NamedTuple):
    """A function as a whole program. `outputs` is what it returned, with a stream in place of each tensor."""

    ir: Ir
    inputs: dict[HostToDeviceStream, Array]
    outputs: Any


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Nested tuples, lists and dicts with each leaf changed. None stays."""
    if isinstance(value, Mapping):
        return {key: mapped(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([mapped(change, item) for item in value])
    return None if value is None else change(value)


def returned_tensors(fn: Callable[..., Any], returned: Any) -> list[Tensor]:
    """The tensors that `fn` returned, in order."""
    leaves: list[Any] = []
    mapped(leaves.append, returned)
    for leaf in leaves or [returned]:
        if not isinstance(leaf, Tensor):
            raise not_a_tensor(
                f"{base_name(fn)} must return tensors, alone or in tuples, lists or dicts", leaf
            )
    return leaves


def argument_names(fn: Callable[..., Any], count: int) -> list[str]:
    """What `fn` calls its first arguments. Raises TypeError unless it takes so many."""
    if not callable(fn):
        raise TypeError(f"the first argument must be a function of tensors, not {type(fn).__name__}")
    try:
        signature = signature_of(fn.build if isinstance(fn, Module) else fn)
    except ValueError:  # some built-in functions have none
        return [f"argument{index}" for index in range(count)]
    try:
        bound = signature.bind(*range(count))
    except TypeError as error:
        raise TypeError(f"{base_name(fn)} cannot take {count} array{'s' * (count != 1)}: {error}") from None
    return [
        f"{name}[{index}]" if isinstance(given, tuple) else name
        for name, given in bound.arguments.items()
        for index in range(len(given) if isinstance(given, tuple) else 1)
    ]


def host_array(data: Any, name: str, downcast: bool) -> Array:
    """One argument as an array."""
    if isinstance(data, Tensor):
        raise TypeError(f"`{name}` must be host data, such as a NumPy array, not the tensor {data.name}")
    try:
        return to_numpy(as_array(data), downcast=downcast, copy=False)
    except TypeError as error:
        raise TypeError(f"`{name}`: {error}. Bind other arguments with a lambda") from None


@contextmanager
def building(ir: Ir) -> Iterator[None]:
    """A block whose ops go into the main graph in sequence, whatever blocks are open around it."""
    with ReplacedContext(Context()), ir.main_graph, in_sequence():
        yield


def stored(t: Tensor) -> DeviceToHostStream:
    """A new stream, to which the tensor is sent from its own IPU."""
    with beside(t):
        stream = d2h_stream(t.shape, t.dtype)
        ops.host_store(stream, t)
    return stream


def set_options(ir: Ir, ir_options: Mapping[str, Any]) -> None:
    """Set some of `ir.options`. A name that is not one of them is a TypeError."""
    known = [field.name for field in dataclasses.fields(ir.options)]
    for name, value in ir_options.items():
        if name not in known:
            advice = "".join(f". Did you mean {near}?" for near in difflib.get_close_matches(name, known, 1))
            raise TypeError(f"{name} is neither a keyword here nor one of ir.options{advice}")
        setattr(ir.options, name, value)


def build(
    fn: Callable[..., Any], data: Sequence[Any], replicas: int, downcast: bool, ir_options: Mapping[str, Any]
) -> Built:
    """A program that loads the arguments, runs `fn` and stores what it returns."""
    ir, inputs, arguments = Ir(replicas), {}, []
    set_options(ir, ir_options)
    leading = (ir.instance_replication_factor,) * (ir.instance_replication_factor > 1)
    with building(ir):
        for name, given in zip(argument_names(fn, len(data)), data, strict=True):
            array = host_array(given, name, downcast)
            array = array if array.ndim else np.broadcast_to(array, leading)
            if array.shape[: len(leading)] != leading:
                raise ValueError(
                    f"`{name}` has the shape {array.shape}, but needs a first axis of {leading[0]}, "
                    "with an entry for each replica"
                )
            stream = h2d_stream(array.shape[len(leading) :], dtypes.dtype.as_dtype(array), f"{name}_stream")
            inputs[stream] = array
            arguments.append(ops.host_load(stream, name))
        returned = fn(*arguments)
        returned_tensors(fn, returned)
        return Built(ir, inputs, mapped(stored, returned))


def evaluate(
    fn: Callable[..., Any],
    /,
    *arrays: Any,
    device: str | DeviceInfo = "cpu",
    replicas: int = 1,
    debug: bool | str | Sequence[str] = False,
    options: CompilationOptions | None = None,
    downcast: bool = True,
    **ir_options: Any,
) -> Any:
    """Run `fn` once on these arrays, and return what it returns with a NumPy array in place of each tensor.

    `fn` is traced in the main graph of a new Ir, under `in_sequence`, so it may make variables, call graphs and write
    in place. Its arguments start on IPU 0. It returns a tensor, or tensors in tuples, lists and dicts.

    Args:
        fn: A function of tensors, or a `popxl.Module`.
        arrays: NumPy arrays, torch tensors, nested lists or numbers. They are never changed.
        device: As a Session's `device_desc`.
        replicas: With several, each array and result has a first axis of that size. A number goes to all.
        debug: As for a Session.
        options: As for a Session.
        downcast: Whether 64-bit data becomes 32-bit, as it does in `popxl.variable`.
        ir_options: Any of `ir.options`, such as `enableStochasticRounding=True`.
    """
    ir, inputs, streams = build(fn, arrays, replicas, downcast, ir_options)
    with Session(ir, device, False, options=options, debug=debug) as session:
        return mapped(session.run(inputs).__getitem__, streams)
