"""Encoders for result lines and output images."""
