"""Windows at run-time offsets."""

__all__: list[str] = []
