"""Exports a PyTorch module to ONNX, and verifies that both give the same outputs."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch

from maskrt.core.errors import MaskrtError
from maskrt.export.graph.builder import IR_VERSION, OPSET
from maskrt.runtime.engines.onnx_runtime import CpuEngine

TOLERANCE = 1e-3  # relative to an output's largest absolute value


class _PositionalInputs(torch.nn.Module):
    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, inputs: list[torch.Tensor]) -> object:
        return self.net(*inputs)


def to_onnx(
    module: torch.nn.Module,
    inputs: Mapping[str, torch.Tensor],
    dynamic_axes: Mapping[str, Mapping[int, str]],
    outputs: Sequence[str],
) -> onnx.ModelProto:
    """`inputs` are examples in call order, and `dynamic_axes` names their variable dimensions."""
    module = _PositionalInputs(module).eval()
    examples = list(inputs.values())
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the exporter warns about its own internals
        program = torch.onnx.export(
            module,
            (examples,),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=([dict(dynamic_axes.get(name, {})) for name in inputs],),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
        expected_outputs = module(examples)
    assert program is not None
    model = program.model_proto
    _strip_metadata(model)
    results = CpuEngine(model.SerializeToString())(
        {name: value.numpy() for name, value in inputs.items()}
    )
    for name, expected_output in zip(
        outputs,
        expected_outputs if isinstance(expected_outputs, tuple) else [expected_outputs],
        strict=True,
    ):
        error = np.abs(results[name] - expected_output.numpy()).max() / max(
            expected_output.abs().max().item(), 1e-6
        )
        if not error <= TOLERANCE:
            raise MaskrtError(
                f"exported output {name} differs from PyTorch's by a relative error of "
                f"{error:.2g}; check the weights"
            )
    return model


def _strip_metadata(model: onnx.ModelProto) -> None:
    """Remove the exporter's metadata, which holds stack traces with the user's file paths."""
    graph = model.graph
    protos: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for proto in protos:
        proto.ClearField("metadata_props")
        proto.ClearField("doc_string")
    del graph.value_info[:]
    model.ir_version = IR_VERSION
