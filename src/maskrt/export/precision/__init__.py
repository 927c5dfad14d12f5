"""Converts a bundle to FP16 or INT8, and rejects it if it fails the accuracy check."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath
from maskrt.core.manifest import AccuracyCheckResult
from maskrt.core.progress import show_progress
from maskrt.export.bundling.assembly import replace_variants
from maskrt.export.precision import int8
from maskrt.export.precision.half import check_overflow, to_half
from maskrt.export.precision.ranges import measure_ranges
from maskrt.runtime.accuracy_check import AccuracyChecker, enforce_check, read_check_images
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines.onnx_runtime import CpuEngine

log = logging.getLogger(__name__)

MIN_CALIBRATION_IMAGES = 8  # for INT8 calibration
_MAX_LAYER_GROUPS = 24  # sensitivity is measured for at most this many groups of consecutive layers
_SENSITIVITY_IMAGE_COUNT = 6

Graphs = Mapping[str, onnx.ModelProto]


def set_precision(
    bundle: Bundle, precision: str = "fp32", calibration: StrPath | None = None
) -> Bundle:
    """Return `bundle` in `precision`, with its accuracy check results. Heads stay in FP32."""
    if precision == "int8" and calibration is None:
        raise MaskrtError("INT8 requires representative images; pass --calibration DIR")
    bundle = replace_variants(bundle, "fp32", {})
    images = read_check_images(calibration)
    if precision == "fp32":
        checker = AccuracyChecker(bundle, images, plain=True)
        return _finalize_bundle(
            bundle, "fp32", {}, [checker.check_graphs("FP32, optimised for the CPU", {})]
        )
    roles = [role for role in bundle.manifest.graphs if role != "head"]
    graphs = {role: onnx.load_from_string(bundle.graph(role)) for role in roles}
    return (_convert_to_fp16 if precision == "fp16" else _convert_to_int8)(bundle, graphs, images)


def _convert_to_fp16(bundle: Bundle, graphs: Graphs, images: Sequence[np.ndarray]) -> Bundle:
    checker = AccuracyChecker(bundle, images)
    for role, graph in graphs.items():
        check_overflow(graph, role, checker.prepare_inputs())
    simulated = {
        role: to_half(graph, simulate=True).SerializeToString() for role, graph in graphs.items()
    }
    check = checker.check_graphs("FP16, with its rounding simulated", simulated, plain=True)
    return _finalize_bundle(
        bundle, "fp16", {"gpu": {role: to_half(graph) for role, graph in graphs.items()}}, [check]
    )


def _convert_to_int8(bundle: Bundle, graphs: Graphs, images: Sequence[np.ndarray]) -> Bundle:
    if len(images) < MIN_CALIBRATION_IMAGES:
        raise MaskrtError(
            f"INT8 needs at least {MIN_CALIBRATION_IMAGES} images, got {len(images)}; "
            "100 are recommended"
        )
    if any(
        opset.version < 13
        for graph in graphs.values()
        for opset in graph.opset_import
        if not opset.domain
    ):
        raise MaskrtError("INT8 needs ONNX opset 13 or later; export the network again")
    # Ranges and layers are selected on one half of the images, and validated on the other.
    tuning_checker = AccuracyChecker(bundle, images[::2])
    validation_checker = AccuracyChecker(bundle, images[1::2])
    batches = tuning_checker.prepare_inputs()
    ranges = {
        role: measure_ranges(graph, int8.find_calibration_tensors(graph), batches)
        for role, graph in graphs.items()
    }
    groups = _rank_by_sensitivity(graphs, ranges, batches[:_SENSITIVITY_IMAGE_COUNT])
    if not groups:
        raise MaskrtError("this network has no layers that could be quantised; export it as fp32")

    def build_variants(excluded_count: int) -> dict[str, Graphs]:
        quantized = {
            (role, layer) for role, layers, _ in groups[excluded_count:] for layer in layers
        }
        return {
            variant: {
                role: quantize(
                    graph,
                    {layer for layer_role, layer in quantized if layer_role == role},
                    ranges[role],
                )
                for role, graph in graphs.items()
            }
            for variant, quantize in (
                ("cpu", int8.quantize_for_cpu),
                ("gpu", int8.quantize_for_tensorrt),
            )
        }

    def run_checks(
        checker: AccuracyChecker, variants: Mapping[str, Graphs]
    ) -> list[AccuracyCheckResult]:
        serialized = {
            variant: {role: graph.SerializeToString() for role, graph in role_graphs.items()}
            for variant, role_graphs in variants.items()
        }
        return [
            checker.check_graphs("INT8 for the CPU", serialized["cpu"]),
            checker.check_graphs("INT8 for TensorRT, simulated", serialized["gpu"], plain=True),
        ]

    # Exclude the most sensitive groups from quantization, doubling them until the checks pass.
    excluded_count = 0
    while excluded_count < len(groups) // 2 and any(
        check.status == "failed"
        for check in run_checks(tuning_checker, build_variants(excluded_count))
    ):
        excluded_count = min(2 * excluded_count + 1, len(groups) // 2)
    float_layers = tuple(layer for _, layers, _ in groups[:excluded_count] for layer in layers)
    log.info(
        "Layers kept in float because they are sensitive to INT8: %s",
        ", ".join(float_layers) or "none",
    )
    variants = build_variants(excluded_count)
    return _finalize_bundle(
        bundle, "int8", variants, run_checks(validation_checker, variants), float_layers
    )


def _rank_by_sensitivity(
    graphs: Graphs, ranges: Mapping[str, int8.Ranges], batches: Sequence[np.ndarray]
) -> list[tuple[str, list[str], float]]:
    """Return (role, layers, error) groups, sorted by descending error.

    A group's error is the outputs' relative error when only that group is quantized.
    """
    groups = []
    for role, graph in graphs.items():
        layers = int8.find_quantizable_layers(graph)
        engine = CpuEngine(graph.SerializeToString())
        reference_outputs = [engine({"image": batch}) for batch in batches]
        layer_groups = np.array_split(layers, min(len(layers), _MAX_LAYER_GROUPS)) if layers else []
        for layer_group in show_progress(
            layer_groups, f"Measuring the {role}'s INT8 sensitivity", "groups"
        ):
            quantized_engine = CpuEngine(
                int8.quantize_for_tensorrt(
                    graph, set(layer_group), ranges[role]
                ).SerializeToString()
            )
            errors = [
                _compute_relative_error(quantized_engine({"image": batch}), expected)
                for batch, expected in zip(batches, reference_outputs, strict=True)
            ]
            groups.append((role, layer_group.tolist(), float(np.mean(errors))))
    return sorted(groups, key=lambda group: -group[2])


def _compute_relative_error(
    outputs: Mapping[str, np.ndarray], reference_outputs: Mapping[str, np.ndarray]
) -> float:
    """Return the relative squared error, excluding `boxes`, most of which are background."""
    pairs = (
        (outputs[name], expected) for name, expected in reference_outputs.items() if name != "boxes"
    )
    return sum(
        float(np.square(actual - expected).sum() / (np.square(expected).sum() + 1e-3))
        for actual, expected in pairs
    )


def _finalize_bundle(
    bundle: Bundle,
    precision: str,
    variants: Mapping[str, Graphs],
    checks: Sequence[AccuracyCheckResult],
    float_layers: tuple[str, ...] = (),
) -> Bundle:
    for check in checks:
        enforce_check(check)
    return replace_variants(
        bundle, precision, variants, checks=tuple(checks), float_layers=float_layers
    )
