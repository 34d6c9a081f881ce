"""Tensors, their types and the functions that make them."""
