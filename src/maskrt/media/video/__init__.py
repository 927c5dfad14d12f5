"""Decoding and encoding of files, cameras and streams, with PyAV.

This module imports nothing, so that importing `sources` for an image job does not load PyAV.
"""
