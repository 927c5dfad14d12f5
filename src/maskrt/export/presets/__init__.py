"""Presets and their pretrained heads. Importing this package does not import ONNX."""
