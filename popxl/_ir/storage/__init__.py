"""Buffers and the views over them: which elements a tensor names."""
