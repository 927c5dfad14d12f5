"""The outputs of `maskrt export` for other runtimes: --single-graph, --triton and --deepstream."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from maskrt.cli.options import PATH
from maskrt.core.errors import MaskrtError
from maskrt.runtime.settings import Settings

if TYPE_CHECKING:
    from maskrt.export.deployment.single_graph import GraphOptions
    from maskrt.runtime.bundle import Bundle

_GRAPH_OPTIONS = ("conf", "iou", "max_instances", "mask_size", "device")
_PREFIX = "For other runtimes:"
_OPTIONS = (
    click.option(
        "-o", "--output", type=PATH, help="The bundle directory, or with --single-graph the file."
    ),
    click.option("--overwrite", is_flag=True, help="Replace an existing output."),
    click.option(
        "--single-graph", is_flag=True, help="Write one ONNX graph, with NMS and mask decoding."
    ),
    click.option("--triton", type=PATH, metavar="DIR", help="Write a Triton model repository."),
    click.option(
        "--triton-backend",
        type=click.Choice(["onnxruntime", "tensorrt"]),
        help="With --triton: the single graph's backend.  [default: onnxruntime]",
    ),
    click.option(
        "--deepstream", type=PATH, metavar="DIR", help="Write a graph and a config for nvinfer."
    ),
    click.option(
        "--conf", type=float, help=f"{_PREFIX} keep scores above this.  [default: the model's]"
    ),
    click.option(
        "--iou",
        type=float,
        help=f"{_PREFIX} the overlap at which NMS drops a box.  [default: {Settings.iou}]",
    ),
    click.option(
        "--max-instances",
        type=int,
        help=f"{_PREFIX} the output rows per image.  [default: {Settings.max_instances}]",
    ),
    click.option(
        "--mask-size",
        type=int,
        help=f"{_PREFIX} the side of each mask in the graph's output.  [default: the model's]",
    ),
    click.option(
        "--device",
        type=click.Choice(["auto", "cpu", "cuda"]),
        help=f"{_PREFIX} the device to optimise for.  [default: cuda for TensorRT, else auto]",
    ),
)


def output_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def parse_deployment(
    output: Path | None, overwrite: bool, options: dict[str, Any]
) -> Deployment | None:
    """Pop this module's options from `options`, and validate the output. None means a bundle."""
    targets = {name: options.pop(name) for name in ("single_graph", "triton", "deepstream")}
    targets = {name: value for name, value in targets.items() if value}
    backend = options.pop("triton_backend")
    values = {name: value for name in _GRAPH_OPTIONS if (value := options.pop(name)) is not None}
    if len(targets) > 1:
        raise click.UsageError("pass only one of --single-graph, --triton and --deepstream")
    target = next(iter(targets), None)
    if backend and target != "triton":
        raise click.UsageError("--triton-backend applies only with --triton")
    if target in ("triton", "deepstream"):
        if output:
            raise click.UsageError(f"--{target} names the output directory; omit -o")
        output = targets[target]
    if not output:
        raise click.UsageError("Missing option '-o' / '--output'.")
    if not target:
        if values:
            name = min(values).replace("_", "-")
            raise click.UsageError(
                f"--{name} applies only with --single-graph, --triton or --deepstream"
            )
        return None
    uses_tensorrt = target == "deepstream" or backend == "tensorrt"
    if uses_tensorrt and values.setdefault("device", "cuda") == "cpu":
        raise click.UsageError("--device cpu does not apply to TensorRT or DeepStream")
    from maskrt.export.deployment.single_graph import GraphOptions

    deployment = Deployment(target, output, overwrite, GraphOptions(**values), backend)
    deployment.validate_output()
    graph_path = output / "model.onnx" if target == "deepstream" else output
    for source in (Path(value) for value in options.values() if isinstance(value, str | Path)):
        if graph_path.is_file() and graph_path.resolve().is_relative_to(source.resolve()):
            raise MaskrtError(f"{graph_path} is an input of this export; choose another output")
    return deployment


@dataclass(frozen=True)
class Deployment:
    target: str
    path: Path
    overwrite: bool
    options: GraphOptions
    triton_backend: str | None

    def validate_output(self) -> None:
        from maskrt.export.deployment.deepstream import DeepStreamDirectory
        from maskrt.export.deployment.outputs import validate_output_files
        from maskrt.export.deployment.triton import TritonRepository

        if self.target == "triton":
            TritonRepository(self.path).validate(self.overwrite)
        elif self.target == "deepstream":
            DeepStreamDirectory(self.path).validate(self.overwrite)
        else:
            validate_output_files([self.path], self.overwrite)

    def write(
        self,
        bundle: Bundle,
        precision: str | None,
        calibration: Path | None,
        size: tuple[int, int] | None,
    ) -> None:
        """`size` is the single graph's (height, width). A None keeps the bundle's value."""
        from maskrt.export.bundling.validation import validate_bundle
        from maskrt.export.deployment import deepstream, single_graph, triton
        from maskrt.export.deployment.outputs import write_files
        from maskrt.export.deployment.validation import build_checked_graph
        from maskrt.export.precision import set_precision
        from maskrt.runtime.accuracy_check import read_check_images
        from maskrt.runtime.static_shapes import fix_input_size

        options = self.options
        if self.target != "triton":
            single_graph.require_detector(bundle.manifest)
        if self.target == "deepstream" and not bundle.manifest.gives_masks:
            raise MaskrtError("--deepstream needs masks; add a mask head with --head portable")
        single_graph.validate_input_size(bundle.manifest.preprocessing, size)
        validate_bundle(bundle)
        if precision:
            bundle = set_precision(bundle, precision, calibration)
        elif options.device == "cpu":
            single_graph.require_seven_bit_weights(bundle)
        graph = None
        if bundle.manifest.pipeline != "mdnn":
            fixed_bundle = fix_input_size(bundle, size)
            if self.target == "deepstream":
                mask_size = options.mask_size or min(
                    single_graph.choose_mask_size(fixed_bundle, options.max_instances),
                    deepstream.get_max_mask_size(
                        options.max_instances, len(bundle.manifest.labels)
                    ),
                )
                options = replace(options, mask_size=mask_size, has_black_padding=True)
            graph = build_checked_graph(fixed_bundle, options, read_check_images(calibration))

        if self.target == "triton":
            repository = triton.TritonRepository(self.path)
            backend = self.triton_backend or "onnxruntime"
            repository.write(bundle, graph, options, backend, self.overwrite)
            commands = [["tritonserver", f"--model-repository={self.path}"]]
            if graph is not None and backend == "tensorrt":
                commands.insert(0, triton.make_trtexec_arguments(repository, graph))
            click.echo(f"Wrote {self.path}. To serve it, in Triton's environment:")
            for command in commands:
                click.echo(f"  {shlex.join(command)}")
            return
        assert graph is not None
        if self.target == "deepstream":
            directory = deepstream.DeepStreamDirectory(self.path)
            conf = bundle.manifest.default_conf if options.conf is None else options.conf
            directory.write(graph, bundle.manifest, conf, self.overwrite)
            click.echo(f"Wrote {self.path}. Set nvinfer's config-file-path to {directory.config}")
        else:
            self.validate_output()
            write_files({self.path: graph.SerializeToString()})
            click.echo(f"Wrote {self.path}. Its metadata has the labels and the resize rule.")
