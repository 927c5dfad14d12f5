"""Importers for Darknet files and ONNX models."""
