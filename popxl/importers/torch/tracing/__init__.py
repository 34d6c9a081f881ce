"""From a module to a graph of ATen ops that has no writes. `export.py` is the entry."""
