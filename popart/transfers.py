"""Connects a step's arrays or callbacks to a program's streams."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

import popxl
from popart.arrays import check_size, readable, writable
from popart.lowering.program import Program
from popart.lowering.settings import Settings
from popart.model_files import BROADCAST_KEY
from popart.stepio import PyStepIO, PyStepIOCallback
from popxl.errors import RunError
from popxl.extending import sparse_zeros
from popxl.importers.onnx import OnnxModel, element_types
from popxl.streams import Stream
from popxl.utils import Array


def _check_ids(what: str, given: Collection[str], needed: Collection[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise RunError(f"the step has an array for {unknown[0]!r}, but the {what}s are {list(known)}")
    if missing := [name for name in needed if name not in given]:
        raise RunError(f"the step has no array for the {what} {missing[0]!r}")


def _check_holds(subject: str, array: Array, values: Array) -> None:
    if array.dtype != values.dtype and (lost := values[values.astype(array.dtype) != values]).size:
        raise RunError(
            f"{subject} is {array.dtype}, which cannot hold {lost[0]}. Give it an array of {values.dtype}"
        )


class Transfers:
    """Runs a session on either kind of step IO. A stream's array has a slot for each micro-batch and replica."""

    def __init__(self, model: OnnxModel, program: Program, settings: Settings) -> None:
        self._program, self._specs, self._settings = program.step, program.specs, settings
        keys = {entry.key for entry in model.proto.metadata_props}
        self._broadcast = {name for name in model.inputs if BROADCAST_KEY + name in keys}
        types = {name: declared.tensor_type.elem_type for name, declared in model.inputs.items()}
        self._declared = {
            name: element_types.numpy_type(kind) if kind else None for name, kind in types.items()
        }
        self._weights = model.initializers.keys()
        self._ids: dict[Stream, str] = {stream: name for name, stream in program.step.inputs.items()}
        self._ids.update((anchor.stream, name) for name, anchor in program.step.outputs.items())
        self._buffers: dict[Stream, Array] = {}
        self._callbacks: PyStepIOCallback | None = None
        self._counts: Counter[tuple[Stream, int | None]] = Counter()

    def run_arrays(self, session: popxl.Session, step: PyStepIO) -> None:
        """One run, which reads and fills the user's arrays in place where it can."""
        program = self._program
        given = [name for name in step.inputs if name not in self._weights]
        _check_ids("input", given, program.inputs, self._declared)
        _check_ids("anchor", step.outputs, program.outputs, program.outputs)
        inputs = {stream: self._input(name, step) for name, stream in program.inputs.items()}
        outputs, indirect = {}, []
        for name, anchor in program.outputs.items():
            subject, stream = f"the anchor {name!r}", anchor.stream
            array = writable(
                subject, step.outputs[name], self._specs[name].dtype.as_numpy(), stream.dtype.as_numpy()
            )
            if step.checks_sizes:
                check_size(subject, array, anchor.shape)
            fills_slots = (
                array.size == math.prod(anchor.shape) and anchor.transfers == self._settings.micro_batches
            )
            is_plain = array.flags.c_contiguous and array.flags.aligned
            is_direct = fills_slots and is_plain and array.dtype == stream.dtype.as_numpy()
            outputs[stream] = array if is_direct else self._buffer(stream)
            if not is_direct:
                indirect.append((subject, array, outputs[stream][: anchor.transfers]))
        self._run(session, inputs, outputs)
        for subject, array, values in indirect:
            _check_holds(subject, array, values)
            if array.size == values.size:
                array[...] = values.reshape(array.shape)
            elif array.size:
                array.flat[np.arange(values.size) % array.size] = values.ravel()

    def run_callbacks(self, session: popxl.Session, step: PyStepIOCallback) -> None:
        """One run of a session that was made with `on_transfer`."""
        self._callbacks, self._counts = step, Counter()
        inputs = {stream: self._buffer(stream) for stream in self._program.inputs.values()}
        self._run(session, inputs, {a.stream: self._buffer(a.stream) for a in self._program.outputs.values()})

    def on_transfer(self, stream: Stream, replica: int) -> None:
        """Fill the slot that a replica is about to load, or pass on the one that it has stored."""
        step, name = self._callbacks, self._ids[stream]
        assert step is not None
        position = self._counts[stream, replica]
        self._counts[stream, replica] += 1
        slots = self._buffer(stream)[position]
        if isinstance(stream, popxl.DeviceToHostStream):
            subject = f"the anchor {name!r}"
            array = writable(
                subject, step.output_callback(name), self._specs[name].dtype.as_numpy(), slots.dtype
            )
            check_size(subject, array, stream.shape)
            _check_holds(subject, array, slots[replica])
            array[...] = slots[replica].reshape(array.shape)
            step.output_complete_callback(name)
        elif name not in self._broadcast:
            slots[replica] = self._ask(step, name)
            step.input_complete_callback(name)
        elif position == self._counts[stream, None]:  # the first replica to get here asks for all
            self._counts[stream, None] += 1
            slots[...] = self._ask(step, name)
            step.input_complete_callback(name)

    def _ask(self, step: PyStepIOCallback, name: str) -> Array:
        subject, stream = f"the input {name!r}", self._program.inputs[name]
        value = step.input_callback(name, False)
        if value is None:
            raise RunError(f"input_callback returned None for {name!r}, which it may do only for a prefetch")
        array = readable(subject, value, stream.dtype.as_numpy(), self._declared[name])
        check_size(subject, array, stream.shape)
        return array.reshape(stream.shape)

    def _input(self, name: str, step: PyStepIO) -> Array:
        subject, stream, settings = f"the input {name!r}", self._program.inputs[name], self._settings
        array = readable(subject, step.inputs[name], stream.dtype.as_numpy(), self._declared[name])
        replicas = 1 if name in self._broadcast else settings.replicas
        leading = (size for size in (settings.batches, settings.accumulation, replicas) if size > 1)
        if step.checks_sizes or not array.size:
            check_size(subject, array, (*leading, *stream.shape))
        shape = (settings.micro_batches, replicas, *stream.shape)
        array = array.reshape(shape) if step.checks_sizes else np.resize(array, shape)
        return array if replicas == settings.replicas else np.repeat(array, settings.replicas, axis=1)

    def _buffer(self, stream: Stream) -> Array:
        """Slots of our own. Those that are never used take no memory."""
        if stream not in self._buffers:
            shape = (self._settings.micro_batches, self._settings.replicas, *stream.shape)
            memory = sparse_zeros(math.prod(shape) * stream.dtype.itemsize)
            self._buffers[stream] = memory.view(stream.dtype.as_numpy()).reshape(shape)
        return self._buffers[stream]

    def _run(self, session: popxl.Session, inputs: Mapping[Any, Array], outputs: Mapping[Any, Array]) -> None:
        leading = tuple(size for size in (self._settings.micro_batches, self._settings.replicas) if size > 1)

        def shaped(arrays: Mapping[Any, Array]) -> dict[Any, Array]:
            return {stream: array.reshape(leading + stream.shape) for stream, array in arrays.items()}

        session.run_with_outputs(shaped(inputs), shaped(outputs))
