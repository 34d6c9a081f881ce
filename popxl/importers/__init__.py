"""Front ends that turn other frameworks' models into graphs. Each loads its framework only when it is used."""

from popxl.importers.model import ImportedModel

__all__ = ["ImportedModel"]
