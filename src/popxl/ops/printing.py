"""Printing from the device."""

__all__: list[str] = []
