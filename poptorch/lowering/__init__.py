"""Turns options and a trace into the trainer's step, and moves host data to and from its session."""

from poptorch.lowering.program import Program

__all__ = ["Program"]
