"""Transfers to and from remote buffers."""

__all__: list[str] = []
