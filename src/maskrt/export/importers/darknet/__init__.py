"""Imports Darknet cfg and weights files as a bundle, without PyTorch."""

from pathlib import Path

from maskrt.core.files import StrPath, compute_sha256, read_bytes
from maskrt.core.manifest import Origin
from maskrt.export.bundling.assembly import assemble
from maskrt.export.importers.class_names import read_class_names
from maskrt.export.importers.darknet.graph import build_graph
from maskrt.export.importers.darknet.layers import read_network
from maskrt.export.importers.darknet.stages import find_stage_ends, select_taps
from maskrt.export.importers.darknet.weights import fold_weights
from maskrt.runtime.bundle import Bundle


def import_darknet(
    cfg: StrPath,
    weights: StrPath,
    names: StrPath | None = None,
    size: tuple[int, int] | None = None,
) -> Bundle:
    """Return a bundle without a mask head. `size` overrides the cfg's (height, width)."""
    network = read_network(cfg, size)
    labels = read_class_names(names, network.class_count)
    data = read_bytes(weights)
    graph = build_graph(network, fold_weights(network, data, str(weights)))
    return assemble(
        {"detector": graph},
        pipeline="usd",
        labels=labels,
        preprocessing=network.input,
        taps=select_taps(network),
        stage_ends=find_stage_ends(network),
        origins=(Origin(name=Path(weights).name, sha256=compute_sha256(data)),),
    )
