"""Turns an ONNX model and the options of a session into an Ir. It needs the `onnx` extra."""
