"""Measures the value ranges of a graph's tensors on calibration images."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx

from maskrt.core.progress import show_progress
from maskrt.export.graph.builder import make_value_info
from maskrt.export.graph.editor import GraphEditor
from maskrt.runtime.engines.onnx_runtime import CpuEngine


def measure_ranges(
    model: onnx.ModelProto, names: Collection[str], batches: Sequence[np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the minimum and maximum of each tensor in `names`, as (len(batches), 2)."""
    editor = GraphEditor(model)
    reductions = ("ReduceMin", "ReduceMax")
    editor.outputs = []
    for node in editor.original_nodes:
        editor.nodes.append(node)
        # Reducing inside the graph avoids holding every feature map in memory at once.
        for name in (name for name in node.output if name in names):
            for reduction in reductions:
                editor.nodes.append(
                    onnx.helper.make_node(reduction, [name], [f"{name}/{reduction}"], keepdims=0)
                )
                editor.outputs.append(make_value_info(f"{name}/{reduction}", np.float32, []))
    if not editor.outputs:
        return {}
    engine = CpuEngine(editor.make_model().SerializeToString())
    batch_outputs = [
        engine({"image": batch}) for batch in show_progress(batches, "Measuring ranges", "images")
    ]
    return {
        name: np.array(
            [
                [outputs[f"{name}/{reduction}"] for reduction in reductions]
                for outputs in batch_outputs
            ]
        )
        for name in names
    }
