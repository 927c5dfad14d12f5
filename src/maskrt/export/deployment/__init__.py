"""Exports for other runtimes: one ONNX graph, a Triton repository and a DeepStream config."""
