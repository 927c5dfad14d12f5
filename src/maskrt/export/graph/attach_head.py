"""Attaches a head to a frozen network: the taps that the head reads become network outputs."""

import copy
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import onnx

from maskrt.core.errors import MaskrtError
from maskrt.core.manifest import Origin, Preprocessing, Tap
from maskrt.export.bundling.assembly import assemble
from maskrt.export.graph.builder import make_value_info
from maskrt.runtime.bundle import Bundle

# The head inputs that come from the pipeline, not from the frozen network.
_PIPELINE_INPUTS = {"image", "kept_boxes", "kept_classes", "kept_indices"}
HEAD_ORIGIN = "mask head"


def expose_taps(bundle: Bundle, names: Iterable[str]) -> onnx.ModelProto:
    """Return the bundle's frozen network, whose tap outputs are exactly the taps in `names`."""
    network = onnx.load_from_string(bundle.graph(bundle.manifest.tap_graph_role))
    taps = {tap.name: tap for tap in bundle.manifest.taps}
    graph = network.graph
    for tap_output in [output for output in graph.output if output.name in taps]:
        graph.output.remove(tap_output)
        graph.node.remove(next(node for node in graph.node if tap_output.name in node.output))
    for name in names:
        if name in taps:
            # Channels last: heads gather whole pixels, and engines' layouts are similar.
            transpose = onnx.helper.make_node(
                "Transpose", [taps[name].source], [name], name, perm=[0, 2, 3, 1]
            )
            graph.node.append(transpose)
            graph.output.append(_make_tap_value_info(taps[name], bundle.manifest.preprocessing))
        elif name not in _PIPELINE_INPUTS and name not in [output.name for output in graph.output]:
            raise MaskrtError(
                f"head input {name!r} is not among the network's outputs or taps {list(taps)}; "
                "train a head with `maskrt fit`"
            )
    return network


def _make_tap_value_info(tap: Tap, preprocessing: Preprocessing) -> onnx.ValueInfoProto:
    dynamic_sides = f"height{tap.stride}", f"width{tap.stride}"
    sides = dynamic_sides if preprocessing.stride else (tap.height, tap.width)
    return make_value_info(tap.name, np.float32, ["batch", *sides, tap.channels])


def detach_head(bundle: Bundle, taps: Iterable[str]) -> Bundle:
    """Return a bundle of the frozen network only, with `taps` as additional outputs."""
    return assemble(
        {bundle.manifest.tap_graph_role: expose_taps(bundle, taps)}, **_get_manifest_fields(bundle)
    )


def _get_manifest_fields(bundle: Bundle, *head_origins: Origin) -> dict[str, Any]:
    """Return the manifest's fields, with the head's origin replaced by `head_origins`."""
    origins = (
        *(origin for origin in bundle.manifest.origins if origin.name != HEAD_ORIGIN),
        *head_origins,
    )
    return msgspec.structs.asdict(bundle.manifest) | {"origins": origins}


def attach_head(
    bundle: Bundle, head: onnx.ModelProto, dictionary: np.ndarray | None, origin: Origin
) -> Bundle:
    """Return `bundle` with `head` attached, replacing any existing head."""
    network = expose_taps(bundle, [value.name for value in head.graph.input])
    # A head accepts any map size; static sizes let engines constant-fold its index arithmetic.
    head = copy.deepcopy(head)
    taps = {tap.name: tap for tap in bundle.manifest.taps}
    preprocessing = bundle.manifest.preprocessing
    for value in head.graph.input:
        if value.name in taps:
            value.CopyFrom(_make_tap_value_info(taps[value.name], preprocessing))
        elif value.name == "image":
            static_sides = preprocessing.height, preprocessing.width
            sides = ("height", "width") if preprocessing.stride else static_sides
            shape = ["batch", preprocessing.channels, *sides]
            value.CopyFrom(make_value_info("image", np.uint8, shape))
    graphs = {bundle.manifest.tap_graph_role: network, "head": head}
    return assemble(graphs, dictionary, **_get_manifest_fields(bundle, origin))
