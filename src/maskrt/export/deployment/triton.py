"""Writes a Triton model repository: a Python-backend model, and the single graph."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx

from maskrt.export.bundling.assembly import describe_tensors
from maskrt.export.deployment.outputs import validate_output_files, write_files
from maskrt.export.deployment.single_graph import GraphOptions
from maskrt.media.outputs.tensors import INPUT_NAME, OUTPUTS, get_output_names
from maskrt.runtime.bundle import Bundle, validate_output_directory

PYTHON_MODEL = "maskrt"
GRAPH_MODEL = "single_graph"
MAX_BATCH_SIZE = 8

_MODEL_PY = '''"""Triton loads this class. Its Python environment needs the maskrt package."""

from maskrt.serving.triton import TritonPythonModel

__all__ = ["TritonPythonModel"]
'''
_PLATFORMS = {"onnxruntime": "onnxruntime_onnx", "tensorrt": "tensorrt_plan"}
_DATA_TYPES = {"uint8": "UINT8", "int32": "INT32", "float32": "FP32"}

_TensorSpec = tuple[str, str, Sequence[int | str]]  # name, Triton's data type, and dims


class TritonRepository:
    """The paths of maskrt's two models. Other models in the directory are left alone."""

    def __init__(self, directory: Path) -> None:
        self.python_config = directory / PYTHON_MODEL / "config.pbtxt"
        self.python_module = directory / PYTHON_MODEL / "1/model.py"
        self.bundle = directory / PYTHON_MODEL / "1/bundle"
        self.graph_config = directory / GRAPH_MODEL / "config.pbtxt"
        self.graph = directory / GRAPH_MODEL / "1/model.onnx"
        self.plan = directory / GRAPH_MODEL / "1/model.plan"

    def validate(self, overwrite: bool) -> None:
        paths = self.python_config, self.python_module, self.graph_config, self.graph, self.plan
        validate_output_files(paths, overwrite)
        validate_output_directory(self.bundle, overwrite)

    def write(
        self,
        bundle: Bundle,
        graph: onnx.ModelProto | None,
        options: GraphOptions,
        backend: str,
        overwrite: bool,
    ) -> None:
        self.validate(overwrite)
        files = {
            self.python_config: format_python_config(bundle, options).encode(),
            self.python_module: _MODEL_PY.encode(),
        }
        if graph is not None:
            files[self.graph_config] = format_graph_config(graph, backend, options.device).encode()
            files[self.graph] = graph.SerializeToString()
        bundle.write(self.bundle, overwrite)
        # Triton would go on serving an earlier export's engine or graph.
        write_files(files, {self.plan, self.graph, self.graph_config} - files.keys())
        for directory in self.graph.parents[:2]:  # Triton does not start with an empty model
            if directory.is_dir() and not any(directory.iterdir()):
                directory.rmdir()


def format_python_config(bundle: Bundle, options: GraphOptions) -> str:
    """The parameters are keywords of `maskrt.load`."""
    settings = options.get_settings(bundle.manifest)
    output_names = get_output_names(bundle.manifest.gives_masks)
    outputs = ((name, *OUTPUTS[name]) for name in output_names)
    parameters = {
        "device": options.device,
        "conf": settings.conf,
        "iou": settings.iou,
        "max_instances": settings.max_instances,
        "batch_size": settings.batch_size,
    }
    lines = [
        'backend: "python"',
        "max_batch_size: 0",  # the outputs have a row for each instance, not for each image
        *_format_tensors("input", [(INPUT_NAME, "BYTES", [-1])]),
        *_format_tensors("output", outputs),
        '# One process. The "device" parameter selects where maskrt runs.',
        "instance_group { count: 1 kind: KIND_CPU }",
        *_format_parameters(parameters),
    ]
    return "\n".join(lines) + "\n"


def format_graph_config(model: onnx.ModelProto, backend: str, device: str) -> str:
    """The parameters are the graph's metadata, which clients read from the model's config."""
    is_batched = supports_batches(model)
    lines = [f'platform: "{_PLATFORMS[backend]}"']
    lines.append(f"max_batch_size: {MAX_BATCH_SIZE if is_batched else 0}")
    for field, values in (("input", model.graph.input), ("output", model.graph.output)):
        tensors = (
            (tensor.name, _DATA_TYPES[tensor.dtype], tensor.shape[1 if is_batched else 0 :])
            for tensor in describe_tensors(values)
        )
        lines += _format_tensors(field, tensors)
    if is_batched:
        lines.append("dynamic_batching {}")
    if device == "cpu":
        lines.append("instance_group { kind: KIND_CPU }")
    lines += _format_parameters({item.key: item.value for item in model.metadata_props})
    return "\n".join(lines) + "\n"


def supports_batches(model: onnx.ModelProto) -> bool:
    return describe_tensors(model.graph.input)[0].shape[0] != 1


def make_trtexec_arguments(repository: TritonRepository, model: onnx.ModelProto) -> list[str]:
    """The command that builds the engine. It must run with the TensorRT version of Triton."""
    arguments = ["trtexec", f"--onnx={repository.graph}", f"--saveEngine={repository.plan}"]
    arguments.append("--stronglyTyped")
    if supports_batches(model):
        image_shape = "x".join(map(str, describe_tensors(model.graph.input)[0].shape[1:]))
        batch_sizes = {"min": 1, "opt": 1, "max": MAX_BATCH_SIZE}
        arguments += [f"--{k}Shapes=image:{size}x{image_shape}" for k, size in batch_sizes.items()]
    return arguments


def _format_tensors(field: str, tensors: Iterable[_TensorSpec]) -> list[str]:
    lines = []
    for name, data_type, dims in tensors:
        data_type = "STRING" if data_type == "BYTES" else data_type
        # Triton rejects empty dims, so one value for each image is a reshaped [1].
        shape = f"dims: {list(dims)}" if dims else "dims: [1] reshape { shape: [] }"
        lines.append(f'{field} {{ name: "{name}" data_type: TYPE_{data_type} {shape} }}')
    return lines


def _format_parameters(parameters: Mapping[str, object]) -> list[str]:
    """The values are printable ASCII, which JSON and protobuf's text format escape alike."""
    return [
        f'parameters {{ key: "{key}" value {{ string_value: {json.dumps(str(value))} }} }}'
        for key, value in parameters.items()
    ]
