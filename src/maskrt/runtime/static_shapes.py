"""Gives a bundle with a dynamic height and width one input size, as GPU engines require."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from maskrt.core.files import compute_sha256
from maskrt.core.manifest import Tensor
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines.onnx_runtime import CpuEngine

Shapes = Mapping[str, tuple[int, ...]]


def fix_input_size(bundle: Bundle, size: tuple[int, int] | None = None) -> Bundle:
    """`bundle` in memory with a static (height, width), by default its full one.

    A bundle with no `stride` is returned as it is. The batch dimension stays dynamic.
    """
    manifest = bundle.manifest
    spec = manifest.preprocessing
    if spec.stride is None:
        return bundle
    height, width = size or (spec.height, spec.width)
    # ONNX's shape inference cannot follow the arithmetic that detectors do on their input's size.
    arrays = {"image": np.zeros((1, spec.channels, height, width), np.uint8)}
    arrays |= CpuEngine(bundle.graph("detector"), optimise=False)(arrays)
    shapes = {name: array.shape for name, array in arrays.items()}
    files, hashes, graphs = dict(bundle.files), dict(manifest.files), {}
    for role, graph in manifest.graphs.items():
        for name in (graph.file, *graph.forms.values()):
            files[name] = _fix_graph(files[name], shapes)
            hashes[name] = compute_sha256(files[name])
        graphs[role] = msgspec.structs.replace(
            graph,
            inputs=_fix_tensors(graph.inputs, shapes),
            outputs=_fix_tensors(graph.outputs, shapes),
        )
    spec = msgspec.structs.replace(spec, height=height, width=width, stride=None)
    manifest = msgspec.structs.replace(manifest, preprocessing=spec, graphs=graphs, files=hashes)
    return replace(bundle, manifest=manifest, files=files)


def _fix_tensors(tensors: Sequence[Tensor], shapes: Shapes) -> tuple[Tensor, ...]:
    return tuple(
        Tensor(
            tensor.name, tensor.dtype, tensor.shape[:1] + shapes.get(tensor.name, tensor.shape)[1:]
        )
        for tensor in tensors
    )


def _fix_graph(data: bytes, shapes: Shapes) -> bytes:
    import onnx

    model = onnx.load_from_string(data)
    value: Any
    for value in (*model.graph.input, *model.graph.output):
        dimensions = value.type.tensor_type.shape.dim
        for dimension, size in zip(dimensions[1:], shapes.get(value.name, ())[1:], strict=False):
            dimension.dim_value = size
    return model.SerializeToString()
