"""A back end that computes every float of a program in float64, whatever its dtype."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from popxl import dtypes, ops
from popxl._ir import Buffer, Constant, Ir, TensorSpec, View
from popxl._ir.graph import draft_graph
from popxl._ir.tensor.base import constant_in
from popxl.backends import CpuBackend, ReferenceBackend
from popxl.compiler import CompilationOptions, Function, Instruction, Program
from popxl.compiler.driver import legalise
from popxl.compiler.emitter import temporary
from popxl.compiler.numerics import Numerics
from popxl.compiler.program import READ, WRITE, copy_instruction, redirected
from popxl.compiler.target import Executable
from popxl.dtype_sets import FLOAT8, FLOATS
from popxl.utils import Array

_WIDER = dict.fromkeys(FLOATS - {dtypes.float64}, dtypes.float64) | {dtypes.complex64: dtypes.complex128}


def _looks_rounded(data: Array) -> bool:
    """False for numbers such as 0.5 and 3, which have at most five bits and so were surely meant."""
    fractions, _ = np.frexp(data.real[np.isfinite(data)])
    return bool((fractions * 2**5 % 1).any())


def _cast(source: View, target: View, at: Instruction) -> Instruction:
    if source.dtype is target.dtype:
        return copy_instruction(target, source, at.origin, at.placement)
    attributes = {"data_type": target.dtype}
    return Instruction(
        ops.cast.kind, (source, target), READ + WRITE, ("t",), attributes, at.origin, at.placement
    )


class Float64Backend(ReferenceBackend):
    """Takes a program apart into primitives under its own dtypes, and runs those in float64 on the engine.

    So it needs no op to have a float64 form. The program's float streams must be float64, and it has no variables.

    Attributes:
        constant_dtypes: The dtypes that the loaded programs' constants had been rounded to.
        elements: How many elements the last loaded program writes, as a measure of its cost.
    """

    name = "float64"

    def __init__(self, ir: Ir) -> None:
        self._ir, self._draft = ir, draft_graph(ir, "float64")
        self._buffers: dict[Buffer, Buffer] = {}
        self.constant_dtypes: set[dtypes.dtype] = set()
        self.elements = 0

    def load(self, program: Program, options: CompilationOptions) -> Executable:
        """The engine's executable for the widened Program."""
        new: dict[Function, Function] = {}
        for function in program.functions:
            parameters = {self._buffer(buffer): mode for buffer, mode in function.parameters.items()}
            body = [wide for i in redirected(function.body, new) for wide in self._widened(i)]
            new[function] = Function(function.name, parameters, body)
        self.elements = sum(view.size for f in program.functions for i in f.body for view in i.written)
        engine = CpuBackend()
        options = CompilationOptions(backend=engine)
        program = dataclasses.replace(program, main=new[program.main], numerics=Numerics())
        return engine.load(legalise(program, self._ir, options), options)

    def _buffer(self, buffer: Buffer) -> Buffer:
        if buffer.dtype in _WIDER and buffer not in self._buffers:
            dtype, t = _WIDER[buffer.dtype], buffer.tensor
            if buffer.role == "constant" and isinstance(t, Constant):
                data = t.data.astype(dtype.as_numpy())
                if _looks_rounded(data):
                    self.constant_dtypes.add(buffer.dtype)
                t = constant_in(self._draft, t.name, data, TensorSpec(t.shape, dtype), t.source)
            self._buffers[buffer] = Buffer(dtype, buffer.shape, buffer.role, t)
        return self._buffers.get(buffer, buffer)

    def _widened(self, i: Instruction) -> Iterator[Instruction]:
        wide = [view._replace(buffer=self._buffer(view.buffer)) for view in i.operands]
        computes_float8 = not i.callees and any(view.dtype in FLOAT8 for view in i.operands)
        if i.kind is ops.bitcast.kind or computes_float8:  # these depend on the format, so it is kept
            own = [temporary(v.dtype, v.shape) if v.dtype in _WIDER else v for v in i.operands]
            pairs = [row for row in zip(own, wide, i.modes, strict=True) if row[0].dtype in _WIDER]
            yield from (_cast(view, narrow, i) for narrow, view, mode in pairs if mode != WRITE)
            yield i.with_operands(own)
            yield from (_cast(narrow, view, i) for narrow, view, mode in pairs if mode != READ)
        elif i.kind is ops.cast.kind:
            yield _cast(wide[0], wide[1], i)
        else:
            attributes = {
                name: _WIDER.get(value, value) if isinstance(value, dtypes.dtype) else value
                for name, value in i.attributes.items()
            }
            yield i._replace(operands=tuple(wide), attributes=attributes)
