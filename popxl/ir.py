"""A whole program."""

from popxl._ir.ir import Ir

__all__ = ["Ir"]
