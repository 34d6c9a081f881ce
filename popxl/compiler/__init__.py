"""From an Ir to a Program that a back end can load."""

from popxl.compiler.driver import compile
from popxl.compiler.location import CallSite, Location, current_location
from popxl.compiler.numerics import Numerics
from popxl.compiler.options import OPTIMISATIONS, CompilationOptions
from popxl.compiler.program import Function, Instruction, Program

__all__ = [
    "OPTIMISATIONS",
    "CallSite",
    "CompilationOptions",
    "Function",
    "Instruction",
    "Location",
    "Numerics",
    "Program",
    "compile",
    "current_location",
]
