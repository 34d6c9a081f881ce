"""Ops on float8 tensors."""

__all__: list[str] = []
