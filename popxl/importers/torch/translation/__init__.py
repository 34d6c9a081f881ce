"""From a graph of ATen ops to a graph of ours. `model_graph.py` is the entry."""
