"""Ops over spatial axes."""

__all__: list[str] = []
