"""A back end in plain NumPy. It runs only the primitives, and is the oracle for the others."""

from __future__ import annotations

from popxl.backends.reference.interpreter import Interpreter
from popxl.backends.reference.primitives import PRIMITIVES
from popxl.compiler import CompilationOptions, Program
from popxl.compiler.target import Backend, Executable, OpQuery, Unsupported


class ReferenceBackend(Backend):
    """Runs a Program an instruction at a time, with no optimisation of its own."""

    name = "reference"
    runs_while_loops = True

    def cost(self, query: OpQuery) -> float | Unsupported:
        """The number of elements that a primitive touches."""
        if query.definition in PRIMITIVES or query.definition in Interpreter.TRANSFERS:
            return query.elements
        return Unsupported("it is not a primitive")

    def load(self, program: Program, options: CompilationOptions) -> Executable:
        """An interpreter for the Program."""
        return Interpreter(program)
