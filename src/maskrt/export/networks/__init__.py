"""PyTorch networks, and their export to ONNX. Needs the `train` extra."""
