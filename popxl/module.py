"""Callable objects that build graphs."""

from popxl._ir.tracing import Module

__all__ = ["Module"]
