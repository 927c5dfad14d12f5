"""Converts a cfg's sections to validated layers with known shapes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath, read_text
from maskrt.core.manifest import MAX_INPUT_SIDE, Preprocessing
from maskrt.export.importers.darknet.activations import ACTIVATIONS
from maskrt.export.importers.darknet.cfg import Section, parse_cfg
from maskrt.export.importers.darknet.keys import reject_unread_keys

IMAGE_INDEX = -1  # the first layer's source


class Shape(NamedTuple):
    channels: int
    height: int
    width: int


@dataclass(frozen=True)
class Layer:
    """The base class is an identity layer, as [dropout] is at inference."""

    sources: tuple[int, ...]
    shape: Shape


@dataclass(frozen=True)
class Convolution(Layer):
    kernel: tuple[int, int, int, int]  # filters, channels per group, height, width
    groups: int
    strides: tuple[int, int]
    dilation: int
    padding: int
    batch_norm: bool
    activation: str


@dataclass(frozen=True)
class MaxPool(Layer):
    size: int
    strides: tuple[int, int]
    padding: int  # the total of both sides


@dataclass(frozen=True)
class Route(Layer):
    groups: int
    group: int


@dataclass(frozen=True)
class Shortcut(Layer):
    activation: str


@dataclass(frozen=True)
class Upsample(Layer):
    factor: int
    scale: float


@dataclass(frozen=True)
class Yolo(Layer):
    class_count: int
    anchors: tuple[tuple[float, float], ...]
    scale_xy: float
    new_coords: bool


@dataclass
class Network:
    input: Preprocessing
    layers: list[Layer]

    def get_shape(self, index: int) -> Shape:
        if index == IMAGE_INDEX:
            return Shape(self.input.channels, self.input.height, self.input.width)
        return self.layers[index].shape

    @property
    def last_index(self) -> int:
        return len(self.layers) - 1

    @property
    def yolo_layers(self) -> dict[int, Yolo]:
        return {i: layer for i, layer in enumerate(self.layers) if isinstance(layer, Yolo)}

    @property
    def class_count(self) -> int:
        return next(iter(self.yolo_layers.values())).class_count


def get_tensor_name(index: int) -> str:
    """Return the name of a layer's output tensor. `index` is Darknet's layer number."""
    return "normalised" if index == IMAGE_INDEX else f"layer{index}"


def read_network(cfg: StrPath, size: tuple[int, int] | None = None) -> Network:
    net_section, *sections = parse_cfg(read_text(cfg), str(cfg))
    network = Network(_read_preprocessing(net_section, size), [])
    reject_unread_keys(net_section, "net")
    for section in sections:
        kind = {"conv": "convolutional", "max": "maxpool"}.get(section.kind, section.kind)
        if kind not in _READERS:
            supported = ", ".join(f"[{name}]" for name in _READERS)
            raise section.make_error(f"the layer [{kind}] is not supported; supported: {supported}")
        layer = _READERS[kind](section, network)
        reject_unread_keys(section, kind)
        if min(layer.shape) < 1:
            raise section.make_error("this layer's output is empty; use a larger input size")
        if max(layer.shape[1:]) > MAX_INPUT_SIDE:
            raise section.make_error(f"this layer's output has a side of over {MAX_INPUT_SIDE}")
        if any(
            source != IMAGE_INDEX and isinstance(network.layers[source], Yolo)
            for source in layer.sources
        ):
            raise section.make_error(
                "this layer reads the output of a [yolo] layer; bypass it with a [route]"
            )
        network.layers.append(layer)
    if not network.yolo_layers:
        raise MaskrtError(
            f"{cfg} has no [yolo] layer; expected the cfg of a YOLOv3 or later detector"
        )
    return network


def _read_preprocessing(net_section: Section, size: tuple[int, int] | None) -> Preprocessing:
    cfg_size = (
        net_section.get_number("height", int, minimum=1),
        net_section.get_number("width", int, minimum=1),
    )
    height, width = size or cfg_size
    if not (0 < height <= MAX_INPUT_SIDE and 0 < width <= MAX_INPUT_SIDE):
        raise MaskrtError(
            f"the input size is {width}x{height}; each side must be from 1 to {MAX_INPUT_SIDE}"
        )
    channels = net_section.get_number("channels", int)
    if channels not in (1, 3):
        raise net_section.make_error(f"channels must be 1 or 3, got {channels}", "channels")
    letterbox = bool(net_section.get_number("letter_box", int, 0))
    return Preprocessing(
        height=height, width=width, channels=1 if channels == 1 else 3, letterbox=letterbox
    )


def _read_strides(section: Section) -> tuple[int, int]:
    stride = section.get_number("stride", int, 1, minimum=1)
    return section.get_number("stride_y", int, stride, minimum=1), section.get_number(
        "stride_x", int, stride, minimum=1
    )


def _compute_window_shape(
    channels: int, source: Shape, margin: int, strides: tuple[int, int]
) -> Shape:
    """Return a sliding window's output shape. `margin` is total padding minus window size."""
    return Shape(
        channels,
        (source.height + margin) // strides[0] + 1,
        (source.width + margin) // strides[1] + 1,
    )


def _read_activation(section: Section, default: str) -> str:
    name = section.get_text("activation", default)
    if name not in ACTIVATIONS:
        supported = ", ".join(ACTIVATIONS)
        raise section.make_error(
            f"activation={name} is not supported; supported: {supported}", "activation"
        )
    return name


def _read_layer_indices(section: Section, key: str, network: Network) -> tuple[int, ...]:
    current_index = len(network.layers)
    indices = tuple(n + current_index if n < 0 else n for n in section.get_numbers(key, int))
    if not all(0 <= index < current_index for index in indices):
        raise section.make_error(
            f"{key} must refer to earlier layers (0 to {current_index - 1})", key
        )
    return indices


def _check_same_size(section: Section, shapes: list[Shape], network: Network) -> None:
    if len({shape[1:] for shape in shapes}) > 1:
        sizes = " and ".join(f"{shape.width}x{shape.height}" for shape in shapes)
        raise section.make_error(
            f"cannot combine maps of {sizes} at an input of {network.input.width}x"
            f"{network.input.height}; each side must be a multiple of the network's stride, "
            "which is usually 32"
        )


def _read_convolution(section: Section, network: Network) -> Layer:
    source = network.get_shape(network.last_index)
    filters, size, groups = (
        section.get_number(key, int, 1, minimum=1) for key in ("filters", "size", "groups")
    )
    if filters % groups or source.channels % groups:
        message = f"{groups} groups do not divide {source.channels} channels and {filters} filters"
        raise section.make_error(message, "groups")
    dilation = section.get_number("dilation", int, 1, minimum=1)
    dilation = dilation if size > 1 else 1
    padding = section.get_number("padding", int, 0)
    padding = size // 2 if section.get_number("pad", int, 0) else padding
    strides = _read_strides(section)
    return Convolution(
        sources=(network.last_index,),
        shape=_compute_window_shape(filters, source, 2 * padding - size, strides),
        kernel=(filters, source.channels // groups, size, size),
        groups=groups,
        strides=strides,
        dilation=dilation,
        padding=padding * dilation,
        batch_norm=bool(section.get_number("batch_normalize", int, 0)),
        activation=_read_activation(section, "logistic"),
    )


def _read_maxpool(section: Section, network: Network) -> Layer:
    source = network.get_shape(network.last_index)
    strides = _read_strides(section)
    size = section.get_number("size", int, section.get_number("stride", int, 1), minimum=1)
    padding = section.get_number("padding", int, size - 1)
    if padding > 2 * (size - 1):
        raise section.make_error(
            f"padding={padding} creates windows that contain only padding", "padding"
        )
    shape = _compute_window_shape(source.channels, source, padding - size, strides)
    return MaxPool((network.last_index,), shape, size, strides, padding)


def _read_route(section: Section, network: Network) -> Layer:
    sources = _read_layer_indices(section, "layers", network)
    shapes = [network.get_shape(index) for index in sources]
    _check_same_size(section, shapes, network)
    groups = section.get_number("groups", int, 1, minimum=1)
    group = section.get_number("group_id", int, 0)
    if group >= groups or any(shape.channels % groups for shape in shapes):
        raise section.make_error(
            f"cannot select group {group} of {groups} from these layers", "groups"
        )
    channels = sum(shape.channels for shape in shapes) // groups
    return Route(sources, shapes[0]._replace(channels=channels), groups, group)


def _read_shortcut(section: Section, network: Network) -> Layer:
    sources = (network.last_index, *_read_layer_indices(section, "from", network))
    shapes = [network.get_shape(index) for index in sources]
    _check_same_size(section, shapes, network)
    if len(set(shapes)) > 1:
        channels = " and ".join(str(shape.channels) for shape in shapes)
        raise section.make_error(f"a shortcut between {channels} channels is not supported", "from")
    return Shortcut(sources, shapes[0], _read_activation(section, "linear"))


def _read_upsample(section: Section, network: Network) -> Layer:
    channels, height, width = network.get_shape(network.last_index)
    factor = section.get_number("stride", int, 2, minimum=1)
    shape = Shape(channels, height * factor, width * factor)
    return Upsample((network.last_index,), shape, factor, section.get_number("scale", float, 1.0))


def _read_dropout(section: Section, network: Network) -> Layer:
    return Layer((network.last_index,), network.get_shape(network.last_index))


def _read_yolo(section: Section, network: Network) -> Layer:
    source = network.get_shape(network.last_index)
    class_count = section.get_number("classes", int, 20, minimum=1)
    anchor_count = section.get_number("num", int, 1, minimum=1)
    anchor_sizes = section.get_numbers("anchors", float)
    if len(anchor_sizes) < 2 * anchor_count or len(anchor_sizes) % 2:
        raise section.make_error(
            f"num={anchor_count} needs {2 * anchor_count} numbers, got {len(anchor_sizes)}",
            "anchors",
        )
    mask = (
        section.get_numbers("mask", int) if "mask" in section.entries else list(range(anchor_count))
    )
    if not all(0 <= index < anchor_count for index in mask):
        raise section.make_error(f"mask must refer to anchors 0 to {anchor_count - 1}", "mask")
    filter_count = len(mask) * (5 + class_count)
    if source.channels != filter_count:
        raise section.make_error(
            f"{class_count} classes and {len(mask)} anchors need filters={filter_count} "
            f"in the preceding layer, which has {source.channels}"
        )
    if network.yolo_layers and class_count != network.class_count:
        raise section.make_error(
            f"an earlier [yolo] layer has classes={network.class_count}", "classes"
        )
    anchors = tuple((anchor_sizes[2 * index], anchor_sizes[2 * index + 1]) for index in mask)
    scale_xy = section.get_number("scale_x_y", float, 1.0)
    new_coords = section.get_number("new_coords", int, 0)
    return Yolo((network.last_index,), source, class_count, anchors, scale_xy, bool(new_coords))


_READERS = {
    "convolutional": _read_convolution,
    "maxpool": _read_maxpool,
    "route": _read_route,
    "shortcut": _read_shortcut,
    "upsample": _read_upsample,
    "dropout": _read_dropout,
    "yolo": _read_yolo,
}
