"""Ops that are short functions of others."""

__all__: list[str] = []
