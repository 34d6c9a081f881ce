"""Gathers and scatters."""

__all__: list[str] = []
