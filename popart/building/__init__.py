"""Writes ONNX models. It needs the `onnx` extra."""
