"""Runs a convolutional ONNX graph in PyTorch, on its device and with gradients."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn
from torch.nn import functional


class OnnxModule(nn.Module):
    """The initializers in `trainable_names` are parameters.

    Constants that describe shapes stay on the CPU, so reading them never synchronizes with a GPU.
    """

    def __init__(
        self, model: onnx.ModelProto, device: str, trainable_names: Collection[str] = ()
    ) -> None:
        super().__init__()
        self._model = model
        self._device = device
        self._scale_names = {
            name for node in model.graph.node if node.op_type == "Resize" for name in node.input[1:]
        }
        self._constants = {
            constant.name: self._to_tensor(constant, constant.name)
            for constant in model.graph.initializer
        }
        self._trainable_names = list(trainable_names)
        self.weights = nn.ParameterList(self._constants.pop(name) for name in self._trainable_names)
        self._steps = []
        for node in model.graph.node:
            attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
            if node.op_type == "Constant" and "value" in attributes:
                self._constants[node.output[0]] = self._to_tensor(
                    attributes["value"], node.output[0]
                )
            else:
                self._steps.append((node.op_type, list(node.input), list(node.output), attributes))
        self._output_names = [value.name for value in model.graph.output]
        self._last_uses = {
            name: index for index, step in enumerate(self._steps) for name in step[1] if name
        } | dict.fromkeys(self._output_names, -1)

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Raise NotImplementedError for an unsupported operator or attribute."""
        weights = dict(zip(self._trainable_names, self.weights, strict=True))
        values = {**self._constants, **weights, **inputs}
        for index, (op_type, input_names, output_names, attributes) in enumerate(self._steps):
            if op_type not in _OPERATORS:
                raise NotImplementedError(f"operator {op_type} is not supported")
            result = _OPERATORS[op_type](*(values.get(name) for name in input_names), **attributes)
            if op_type == "Cast" and result.is_floating_point():
                result = result.to(self._device)
            results = result if isinstance(result, tuple) else (result,)
            values.update(zip(output_names, results, strict=True))
            for name in set(input_names):
                if self._last_uses.get(name) == index:
                    del values[name]
        return {name: values[name] for name in self._output_names}

    def export_graph(self) -> onnx.ModelProto:
        """Return a copy of the graph with the current parameter values."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        weights = dict(zip(self._trainable_names, self.weights, strict=True))
        for constant in model.graph.initializer:
            if constant.name in weights:
                values = weights[constant.name].detach().cpu().contiguous().numpy()
                constant.CopyFrom(numpy_helper.from_array(values, constant.name))
        return model

    def _to_tensor(self, constant: onnx.TensorProto, name: str) -> Tensor:
        tensor = torch.from_numpy(numpy_helper.to_array(constant).copy())
        is_shape = tensor.dtype == torch.int64 or name in self._scale_names
        return tensor if is_shape else tensor.to(self._device)


def _require(is_supported: bool, description: str) -> None:
    if not is_supported:
        raise NotImplementedError(f"{description} is not supported")


def _convolve(x: Tensor, kernel: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    top, left, bottom, right = _get_pads(attributes)
    if (top, left) != (bottom, right):
        x, top, left = functional.pad(x, (left, right, top, bottom)), 0, 0
    strides, dilations = attributes.get("strides", 1), attributes.get("dilations", 1)
    groups = attributes.get("group", 1)
    return functional.conv2d(x, kernel, bias, strides, (top, left), dilations, groups)


def _max_pool(x: Tensor, **attributes: Any) -> Tensor:
    top, left, bottom, right = _get_pads(attributes)
    return functional.max_pool2d(
        functional.pad(x, (left, right, top, bottom), value=-torch.inf),
        attributes["kernel_shape"],
        attributes.get("strides", 1),
        dilation=attributes.get("dilations", 1),
        ceil_mode=bool(attributes.get("ceil_mode")),
    )


def _get_pads(attributes: Mapping[str, Any]) -> list[int]:
    _require(attributes.get("auto_pad", b"NOTSET") == b"NOTSET", "auto_pad")
    return attributes.get("pads", [0] * 4)


def _resize(
    x: Tensor, _: Any, scales: Tensor | None, sizes: Tensor | None = None, **attributes: Any
) -> Tensor:
    _require(attributes.get("mode", b"nearest") == b"nearest", "interpolating Resize")
    if sizes is None:
        assert scales is not None
        return functional.interpolate(x, scale_factor=scales[-2:].tolist())
    return functional.interpolate(x, sizes[-2:].tolist())


def _slice(
    x: Tensor, starts: Tensor, stops: Tensor, axes: Tensor | None = None, steps: Any = None
) -> Tensor:
    slices = [slice(None)] * x.ndim
    for index, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        step = 1 if steps is None else int(steps[index])
        slices[axis] = slice(int(starts[index]), int(stops[index]), step)
    return x[tuple(slices)]


def _split(x: Tensor, sizes: Tensor | None = None, axis: int = 0, **attributes: Any) -> Any:
    if "num_outputs" in attributes:
        return x.chunk(attributes["num_outputs"], axis)
    return x.split(attributes["split"] if sizes is None else sizes.tolist(), axis)


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    sizes = enumerate(shape.tolist())
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in sizes])


def _squeeze(x: Tensor, axes: Any = None) -> Tensor:
    return x.squeeze() if axes is None else x.squeeze(torch.as_tensor(axes).tolist())


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    for axis in sorted(torch.as_tensor(axes).tolist()):
        x = x.unsqueeze(axis)
    return x


def _reduce_mean(x: Tensor, axes: Any, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    return x.mean(torch.as_tensor(axes).tolist(), bool(keepdims))


def _sample_grid(x: Tensor, grid: Tensor, **attributes: Any) -> Tensor:
    _require(attributes.get("mode", b"linear").endswith(b"linear"), "non-linear GridSample")
    padding_mode = attributes.get("padding_mode", b"zeros").decode()
    align_corners = bool(attributes.get("align_corners"))
    return functional.grid_sample(x, grid, "bilinear", padding_mode, align_corners)


def _shuffle_pixels(x: Tensor, blocksize: int, mode: bytes = b"DCR") -> Tensor:
    _require(mode == b"CRD", "DepthToSpace in DCR mode")
    return functional.pixel_shuffle(x, blocksize)


_DTYPES: dict[int, torch.dtype] = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.INT32: torch.int32,
    onnx.TensorProto.INT64: torch.int64,
}

_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": torch.add,
    "Cast": lambda x, to: x.to(_DTYPES[to]),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _convolve,
    "DepthToSpace": _shuffle_pixels,
    "Div": lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Exp": torch.exp,
    "Gather": lambda x, indices, axis=0: x[(slice(None),) * (axis % x.ndim) + (indices.long(),)],
    "GridSample": _sample_grid,
    "Identity": lambda x: x,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "MatMul": torch.matmul,
    "MaxPool": _max_pool,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Reciprocal": torch.reciprocal,
    "ReduceMean": _reduce_mean,
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end]),
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Split": _split,
    "Squeeze": _squeeze,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": _unsqueeze,
}
