"""Callable objects that build graphs."""

from popxl._ir.module import Module

__all__ = ["Module"]
