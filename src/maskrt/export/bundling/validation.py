"""Validates a new bundle by running it, before it is written."""

import numpy as np
import onnx

from maskrt.core.errors import MaskrtError
from maskrt.media.images import read_image, sample_photos
from maskrt.runtime.backends.cpu import CpuBackend
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines.onnx_runtime import CpuEngine
from maskrt.runtime.pipelines import make_pipeline
from maskrt.runtime.settings import Settings

_TOLERANCE = 1e-3


def validate_bundle(bundle: Bundle) -> None:
    """Raise MaskrtError unless the graphs are valid and output their declared shapes and ranges."""
    for role in bundle.manifest.graphs:
        try:
            onnx.checker.check_model(bundle.graph(role))
        except onnx.checker.ValidationError as error:
            raise MaskrtError(f"the {role} graph is not valid ONNX: {error}") from error
    pipeline = make_pipeline(
        bundle, CpuBackend(), Settings(), lambda role: CpuEngine(bundle.graph(role))
    )
    images = [read_image(path) for path in sample_photos()[:2]]
    graphs = bundle.manifest.graphs
    outputs = pipeline.infer(images[:1])
    for tensor in (
        output for graph in graphs.values() for output in graph.outputs if output.name in outputs
    ):
        values = outputs[tensor.name]
        dimensions = zip(tensor.shape, values.shape, strict=False)
        if values.ndim != len(tensor.shape) or any(
            isinstance(declared, int) and declared != actual for declared, actual in dimensions
        ):
            raise MaskrtError(
                f"graph output {tensor.name} has shape {values.shape}, expected {tensor.shape}"
            )
        if np.isnan(values).any():
            raise MaskrtError(
                f"graph output {tensor.name} contains NaN; check the weights and the cfg"
            )
    score_name = "scores" if "scores" in outputs else "saliency"
    scores = outputs[score_name]
    if not 0 <= scores.min() <= scores.max() <= 1 + _TOLERANCE:
        raise MaskrtError(
            f"the graph outputs scores from {scores.min():.3g} to {scores.max():.3g}, not in 0..1; "
            "it must end in a sigmoid (with new_coords=1, activation=logistic before each [yolo])"
        )
    if bundle.manifest.supports_batches:
        batch_scores = pipeline.infer(images[::-1])[score_name]
        if not np.allclose(batch_scores[-1:], scores, atol=_TOLERANCE):
            raise MaskrtError("the graph's scores depend on the batch size; export it in eval mode")
