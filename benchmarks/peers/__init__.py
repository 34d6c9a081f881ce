"""Times popxl beside PyTorch and JAX: `python -m benchmarks.peers`."""
