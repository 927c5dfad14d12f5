"""Reads a Darknet weights file as each convolution's kernel and bias, with batch norm folded in."""

import math

import numpy as np

from maskrt.core.errors import MaskrtError
from maskrt.export.importers.darknet.layers import Convolution, Network

EPSILON = 1e-5  # Darknet adds it to the variance, inside the square root

Weights = dict[int, tuple[np.ndarray, np.ndarray]]


def fold_weights(network: Network, data: bytes, file_name: str) -> Weights:
    layers = {i: layer for i, layer in enumerate(network.layers) if isinstance(layer, Convolution)}
    vector_counts = {i: (4 if layer.batch_norm else 1) for i, layer in layers.items()}
    value_counts = [
        vector_counts[i] * layer.kernel[0] + math.prod(layer.kernel) for i, layer in layers.items()
    ]
    major, minor = (int.from_bytes(data[offset : offset + 4], "little") for offset in (0, 4))
    header_size = 20 if major * 10 + minor >= 2 else 16  # from 0.2, the image counter is 64-bit
    expected_size = header_size + 4 * sum(value_counts)
    if len(data) != expected_size:
        cause = "is truncated, or " if len(data) < expected_size else ""
        raise MaskrtError(
            f"{file_name} has {len(data)} bytes, but the cfg needs {expected_size}: "
            f"it {cause}belongs to another cfg"
        )
    values = np.frombuffer(data, "<f4", offset=header_size)
    folded = {}
    for (index, layer), layer_values in zip(
        layers.items(), np.split(values, np.cumsum(value_counts)), strict=False
    ):
        vector_value_count = vector_counts[index] * layer.kernel[0]
        bias, *norm = (
            layer_values[:vector_value_count].reshape(vector_counts[index], -1).astype(np.float64)
        )
        kernel = layer_values[vector_value_count:].reshape(layer.kernel)
        with np.errstate(all="ignore"):
            if norm:
                scale, mean, variance = norm
                gain = scale / np.sqrt(variance + EPSILON)
                kernel, bias = kernel * gain[:, None, None, None], bias - mean * gain
            folded[index] = kernel.astype(np.float32), bias.astype(np.float32)
        if not all(np.isfinite(array).all() for array in folded[index]):
            raise MaskrtError(
                f"{file_name} has NaN, infinity or a negative variance in layer {index}: it is "
                "corrupt or its training diverged; use an earlier checkpoint"
            )
    return folded
