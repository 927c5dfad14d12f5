"""Assembles ONNX graphs and a manifest into a bundle."""

import io
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
import onnx

from maskrt.core.files import compute_sha256
from maskrt.core.manifest import Graph, Manifest, Tensor
from maskrt.runtime.bundle import DICTIONARY_FILE_NAME, Bundle


def assemble(
    graphs: Mapping[str, onnx.ModelProto], dictionary: np.ndarray | None = None, /, **fields: Any
) -> Bundle:
    """Return an FP32 bundle. `graphs` is keyed by role.

    `fields` are the manifest's fields, except `files` and `graphs`, which are computed here.
    """
    files = {f"{role}.onnx": graph.SerializeToString() for role, graph in graphs.items()}
    if dictionary is not None:
        buffer = io.BytesIO()
        np.save(buffer, dictionary.astype(np.float32))
        files[DICTIONARY_FILE_NAME] = buffer.getvalue()
    # Earlier precision results do not apply to new graphs.
    fields |= {"precision": "fp32", "float_layers": (), "checks": ()}
    fields["files"] = {name: compute_sha256(data) for name, data in files.items()}
    fields["graphs"] = {
        role: Graph(
            f"{role}.onnx",
            describe_tensors(model.graph.input),
            describe_tensors(model.graph.output),
        )
        for role, model in graphs.items()
    }
    return Bundle(Manifest(**fields), files)


def replace_variants(
    bundle: Bundle,
    precision: str,
    variants: Mapping[str, Mapping[str, onnx.ModelProto]],
    **fields: Any,
) -> Bundle:
    """Return `bundle` with its precision variants replaced by `variants[variant][role]`."""
    old_files = {name for graph in bundle.manifest.graphs.values() for name in graph.forms.values()}
    files = {name: data for name, data in bundle.files.items() if name not in old_files}
    graphs = {}
    for role, graph in bundle.manifest.graphs.items():
        file_names = {
            variant: f"{role}.{precision}.{variant}.onnx"
            for variant in variants
            if role in variants[variant]
        }
        files |= {
            name: variants[variant][role].SerializeToString()
            for variant, name in file_names.items()
        }
        graphs[role] = msgspec.structs.replace(graph, forms=file_names)
    hashes = {
        name: bundle.manifest.files[name]
        if data is bundle.files.get(name)
        else compute_sha256(data)
        for name, data in files.items()
    }
    return Bundle(
        msgspec.structs.replace(
            bundle.manifest, graphs=graphs, files=hashes, precision=precision, **fields
        ),
        files,
    )


def describe_tensors(values: Iterable[onnx.ValueInfoProto]) -> tuple[Tensor, ...]:
    return tuple(
        Tensor(
            value.name,
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name,
            tuple(
                dim.dim_value or dim.dim_param or "?" for dim in value.type.tensor_type.shape.dim
            ),
        )
        for value in values
    )
