"""Loads a user's ONNX model, runs it on a sample, and prepends maskrt's preprocessing."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath, compute_sha256, read_bytes
from maskrt.core.manifest import MAX_INPUT_SIDE, Origin, Tensor
from maskrt.export.bundling.assembly import describe_tensors
from maskrt.export.graph.builder import Builder, make_value_info
from maskrt.export.graph.editor import make_model_like
from maskrt.export.graph.layers import add_normalization
from maskrt.export.graph.traversal import find_descendants, find_required_nodes, map_producers
from maskrt.export.importers.graph_rewrites import (
    convert_to_float32,
    reverse_input_channels,
    sort_nodes,
)
from maskrt.export.importers.input_format import UNIT_RANGE, InputFormat, Size
from maskrt.export.importers.metadata import read_metadata
from maskrt.kernels import resize
from maskrt.media.images import read_image, sample_photos
from maskrt.runtime.engines.onnx_runtime import CpuEngine

MODEL_PREFIX = "net/"  # prevents collisions between the model's tensor names and maskrt's
WINDOW_OPERATORS = ("Conv", "MaxPool", "AveragePool")
_PIXEL_MASK_NAME = "pixel_mask"  # an input of Hugging Face's DETR models: 1 where not padding
_TARGET_SIZE_NAME = "orig_target_sizes"  # an input of RT-DETR and D-FINE: the boxes' (W, H) scale
_MIN_OPSET = 11
_UNSUPPORTED_TASKS = {  # by the `task` in the metadata
    "keypoints": "a pose model",
    "depth": "a depth model",
    "pose": "a pose model",
    "obb": "an oriented-box model",
    "classify": "a classifier",
    "semantic": "a semantic segmentation model",
}


class ImportedModel:
    """Methods use the model's own tensor names. In a bundle they have `MODEL_PREFIX` prepended."""

    def __init__(self, path: StrPath, size: Size | None = None) -> None:
        self.path = path
        self.origin = Origin(name=Path(path).name, sha256=compute_sha256(read_bytes(path)))
        self.model = _load_onnx(path)
        self.graph = graph = self.model.graph
        if not graph.node:  # an empty file parses as an empty model
            raise MaskrtError(f"cannot read {path} as ONNX: it has no graph; copy it again")
        input_types = {value.type.tensor_type.elem_type for value in graph.input}
        if self.model.producer_name == "maskrt" and onnx.TensorProto.UINT8 in input_types:
            raise MaskrtError(
                f"{path} is a graph that maskrt wrote, for a bundle or for another runtime; "
                "pass the bundle's directory, or the model that it was exported from"
            )
        self.model.ir_version = max(self.model.ir_version, 4)  # initializers need not be inputs
        self.metadata = read_metadata(self.model)
        if kind := _UNSUPPORTED_TASKS.get(self.metadata.task):
            raise MaskrtError(
                f"{path} is {kind} (task {self.metadata.task!r}); "
                "maskrt imports detectors and instance segmenters"
            )
        self.opset = opset = max(
            (entry.version for entry in self.model.opset_import if entry.domain in ("", "ai.onnx")),
            default=0,
        )
        if opset < _MIN_OPSET:
            raise MaskrtError(f"{path} has ONNX opset {opset}; export it again with 17 or 18")
        sort_nodes(graph)
        convert_to_float32(graph)
        constants = {constant.name for constant in graph.initializer}
        inputs = {
            spec.name: spec
            for spec in describe_tensors(
                value for value in graph.input if value.name not in constants
            )
        }
        self._pixel_mask = inputs.pop(_PIXEL_MASK_NAME, None)
        self._target_size = inputs.pop(_TARGET_SIZE_NAME, None)
        image = self._get_image_input(list(inputs.values()))
        batch, _, *sides = image.shape
        self.input_name = image.name
        self.size = self._resolve_size(sides, size)
        self._declared_sides = sides
        self.has_dynamic_size = all(isinstance(side, str) for side in sides)
        self.batch_dimension = "batch" if isinstance(batch, str) else batch
        self.output_names = [output.name for output in graph.output]

    def _get_image_input(self, inputs: Sequence[Tensor]) -> Tensor:
        if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].dtype != "float32":
            actual = ", ".join(f"{spec.name} {spec.dtype} {spec.shape}" for spec in inputs)
            raise MaskrtError(
                f"{self.path} has inputs {actual or '(none)'}; "
                "expected one float32 or float16 input of (B, 3, H, W)"
            )
        batch, channels, *_ = shape = inputs[0].shape
        if isinstance(channels, int) and channels != 3:
            raise MaskrtError(f"{self.path} has input shape {shape}; expected RGB, as (B, 3, H, W)")
        if isinstance(batch, int) and batch != 1:
            raise MaskrtError(
                f"{self.path} has a fixed batch size of {batch}; export it with 1, or a dynamic one"
            )
        return inputs[0]

    def _resolve_size(self, sides: Sequence[int | str], size: Size | None) -> Size:
        is_dynamic = any(isinstance(side, str) for side in sides)
        height, width = size or (is_dynamic and self.metadata.size) or sides
        if isinstance(height, str) or isinstance(width, str):
            raise MaskrtError(f"{self.path} has a dynamic input size; choose one with --size")
        if not (0 < height <= MAX_INPUT_SIDE and 0 < width <= MAX_INPUT_SIDE):
            raise MaskrtError(
                f"the input size is {width}x{height}; each side must be from 1 to {MAX_INPUT_SIDE}"
            )
        return height, width

    def require_declared_size(self) -> None:
        """Raise if `size` differs from a side that the model declares as static."""
        height, width = sides = self._declared_sides
        if any(
            isinstance(declared, int) and declared != side
            for declared, side in zip(sides, self.size, strict=True)
        ):
            raise MaskrtError(f"{self.path} takes {width}x{height} only; omit --size")

    @property
    def scales_pixels(self) -> bool:
        """Whether the model applies arithmetic to the image before its first convolution."""
        pixels = find_descendants(
            self.graph.node, [self.input_name], stop_operators=("Conv", "Shape")
        )
        return any(
            node.op_type in ("Add", "Div", "Mul", "Sub") and not pixels.isdisjoint(node.input)
            for node in self.graph.node
        )

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the computed inputs of window and layout operators, for one image."""
        producers = map_producers(self.graph.node)
        names = dict.fromkeys(
            name
            for node in self.graph.node
            if node.op_type in (*WINDOW_OPERATORS, "Concat", "Flatten", "Reshape")
            for name in node.input[: None if node.op_type == "Concat" else 1]
            if name in producers
        )
        return self.run_sample(UNIT_RANGE, (), list(names))[1] if names else {}

    def check_tensor_names(self, names: Iterable[str]) -> None:
        producers = map_producers(self.graph.node)
        if unknown_names := [name for name in names if name not in producers]:
            raise MaskrtError(
                f"{self.path} has no tensor named {unknown_names[0]}; its outputs are "
                f"{', '.join(self.output_names)}, and a viewer such as Netron lists the others"
            )

    def remove_unused_nodes(self, tensor_names: Iterable[str]) -> None:
        """Remove the nodes that `tensor_names` do not depend on."""
        nodes = onnx.GraphProto(node=find_required_nodes(self.graph.node, tensor_names)[0]).node
        del self.graph.node[:]
        self.graph.node.extend(nodes)

    def run_sample(
        self, input_format: InputFormat, value_names: Sequence[str], shape_names: Sequence[str] = ()
    ) -> tuple[dict[str, np.ndarray], dict[str, tuple[int, ...]]]:
        """Return the values of `value_names` and the shapes of `shape_names` for a sample image."""
        self.check_tensor_names([*value_names, *shape_names])
        op = self.create_builder(input_format)
        op.scope = "probe"
        shape_outputs = {name: op("Shape", MODEL_PREFIX + name) for name in shape_names}
        names = [*(MODEL_PREFIX + name for name in value_names), *shape_outputs.values()]
        model = self.make_model(op, [onnx.ValueInfoProto(name=name) for name in names])
        engine = CpuEngine(model.SerializeToString(), optimise=False)
        results = engine({"image": make_sample_batch(self.size)})
        return (
            {name: results[MODEL_PREFIX + name] for name in value_names},
            {
                name: tuple(results[output_name].tolist())
                for name, output_name in shape_outputs.items()
            },
        )

    def create_builder(self, input_format: InputFormat) -> Builder:
        """Build the graph from the uint8 `image` to the model's outputs, without decoding."""
        mean, std = input_format.mean, input_format.std
        if not (np.isfinite([*mean, *std]).all() and min(std) > 0):
            raise MaskrtError(f"expected a finite mean and a std above zero, got {mean} and {std}")
        graph = onnx.compose.add_prefix_graph(self.graph, MODEL_PREFIX)
        input_name = MODEL_PREFIX + self.input_name
        op = Builder("pre")
        is_unscaled = not any(mean) and np.allclose(np.multiply(std, 255), 1, atol=2e-4)
        is_reordered = input_format.bgr and not reverse_input_channels(graph, input_name)
        pixels = op("Cast", "image", to=onnx.TensorProto.FLOAT)
        if not is_unscaled:
            pixels = add_normalization(op, pixels, mean, std, "pre/normalized")
        if is_reordered:
            op("Gather", pixels, [2, 1, 0], axis=1)
        op.nodes[-1].output[0] = input_name
        self._add_constant_inputs(op, input_name)
        op.nodes += graph.node
        op.constants += graph.initializer
        op.scope = "decode"
        return op

    def _add_constant_inputs(self, op: Builder, pixels: str) -> None:
        batch_size = op("Slice", op("Shape", pixels), [0], [1])
        if self._pixel_mask:
            sides = [
                declared if isinstance(declared, int) else side
                for declared, side in zip(self._pixel_mask.shape[1:], self.size, strict=False)
            ]
            fill_value = onnx.numpy_helper.from_array(np.ones(1, self._pixel_mask.dtype))
            shape = op("Concat", batch_size, sides, axis=0)
            op("ConstantOfShape", shape, value=fill_value, out=MODEL_PREFIX + _PIXEL_MASK_NAME)
        if self._target_size:
            sizes = op("Expand", [self.size[::-1]], op("Concat", batch_size, [2], axis=0))
            element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(self._target_size.dtype))
            op("Cast", sizes, to=element_type, out=MODEL_PREFIX + _TARGET_SIZE_NAME)

    def make_model(
        self,
        op: Builder,
        outputs: Sequence[onnx.ValueInfoProto],
        keep: Iterable[str] = (),
        input_shape: Sequence[int | str] | None = None,
    ) -> onnx.ModelProto:
        """Return the model, without nodes that neither `outputs` nor `keep` depend on."""
        op.remove_unused({*(output.name for output in outputs), *keep})
        shape = input_shape or [self.batch_dimension, 3, *self.size]
        graph = op.make_model(
            "detector", [make_value_info("image", np.uint8, shape)], outputs
        ).graph
        return make_model_like(self.model, graph, producer_name="maskrt")


def _load_onnx(path: StrPath, load_external_data: bool = True) -> onnx.ModelProto:
    try:
        return onnx.load(Path(path), format="protobuf", load_external_data=load_external_data)
    except Exception as error:  # protobuf, checker and file system errors share no base class
        raise MaskrtError(f"cannot read {path} as ONNX: {error}") from error


def list_external_data(path: Path) -> list[Path]:
    """Return the files in the model's directory that its initializers are stored in."""
    locations = {
        entry.value
        for tensor in _load_onnx(path, load_external_data=False).graph.initializer
        for entry in tensor.external_data
        if entry.key == "location"
    }
    directory = path.parent.resolve()
    paths = (Path(os.path.normpath(directory / location)) for location in sorted(locations))
    # `onnx.load` refuses any other location.
    return [file for file in paths if file.is_relative_to(directory) and file.is_file()]


def make_sample_batch(size: Size, image_count: int = 1) -> np.ndarray:
    """Return sample photographs, stretched to `size`, as (`image_count`, 3, H, W) uint8."""
    batch = np.empty((image_count, 3, *size), np.uint8)
    for path, image in zip(sample_photos(), batch, strict=False):
        resize(read_image(path), image)
    return batch
