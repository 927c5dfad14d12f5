"""Finds a Darknet network's backbone, neck and head, and the maps that a mask head should read."""

from maskrt.core.manifest import Tap
from maskrt.export.importers.darknet.layers import (
    IMAGE_INDEX,
    Convolution,
    Network,
    Route,
    Shortcut,
    get_tensor_name,
)


def find_backbone_end(network: Network) -> int:
    """Return the index of the backbone's last layer.

    It ends the last residual block before any [yolo], or else is the first widest convolution.
    """
    layers = network.layers[: max(min(network.yolo_layers) - 1, 0)]
    shortcuts = [i for i, layer in enumerate(layers) if isinstance(layer, Shortcut)]
    if not shortcuts:
        convolutions = [i for i, layer in enumerate(layers) if isinstance(layer, Convolution)]
        return max(convolutions, key=lambda i: layers[i].shape.channels, default=IMAGE_INDEX)
    end = shortcuts[-1]
    # A cross-stage partial block ends with a convolution, a [route] and another convolution.
    has_route = end + 3 < len(layers) and isinstance(layers[end + 2], Route)
    return end + 3 if has_route and len(layers[end + 2].sources) > 1 else end


def find_stage_ends(network: Network) -> dict[str, tuple[str, ...]]:
    """Return each stage's output tensors. The head is the prediction convolutions and decoding."""
    end = find_backbone_end(network)
    backbone_outputs = {
        source for layer in network.layers[end + 1 :] for source in layer.sources if source <= end
    }
    ends = {"pre": {IMAGE_INDEX}, "backbone": backbone_outputs, "neck": _find_neck_ends(network)}
    return {stage: tuple(map(get_tensor_name, sorted(layers))) for stage, layers in ends.items()}


def select_taps(network: Network) -> tuple[Tap, ...]:
    """Select the backbone's last maps at strides 4 and 8, for edges, and the neck's outputs."""
    last_index_by_stride = {
        _get_stride(network, index): index
        for index, layer in enumerate(network.layers[: find_backbone_end(network) + 1])
        if isinstance(layer, Convolution | Shortcut)
    }
    selected = {
        last_index_by_stride[stride] for stride in (4, 8) if stride in last_index_by_stride
    } | _find_neck_ends(network)
    return tuple(
        Tap(
            name=f"map{i}",
            source=get_tensor_name(i),
            stride=_get_stride(network, i),
            **network.get_shape(i)._asdict(),
        )
        for i in sorted(selected, key=lambda i: (_get_stride(network, i), i))
    )


def _find_neck_ends(network: Network) -> set[int]:
    predictors = [yolo.sources[0] for yolo in network.yolo_layers.values()]
    return {source for i in predictors if i != IMAGE_INDEX for source in network.layers[i].sources}


def _get_stride(network: Network, index: int) -> int:
    return round(network.input.width / network.get_shape(index).width)
