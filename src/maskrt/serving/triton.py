"""The model that Triton's Python backend runs. Only Triton's own process can import it."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as pb_utils  # type: ignore[import-not-found]

from maskrt.api import load
from maskrt.core.call_options import split_class_names
from maskrt.core.errors import MaskrtError
from maskrt.media.images import sample_photos
from maskrt.media.outputs.tensors import (
    DTYPES,
    INPUT_NAME,
    OUTPUTS,
    flatten_instances,
    get_output_names,
)
from maskrt.serving.request_options import parse_parameters, resolve_options


class _Parameters(msgspec.Struct, omit_defaults=True):
    """The keywords of `maskrt.load` among the config's parameters; the others are Triton's."""

    device: str | None = None
    engine: str | None = None
    conf: float | None = None
    iou: float | None = None
    max_instances: int | None = None
    batch_size: int | None = None
    threads: int | None = None
    count: int | None = None
    clustering: str | None = None
    classes: str | None = None  # separated by commas


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        parameters = json.loads(args["model_config"]).get("parameters", {})
        values = {key: value["string_value"] for key, value in parameters.items()}
        keywords = msgspec.to_builtins(msgspec.convert(values, _Parameters, strict=False))
        if "classes" in keywords:
            keywords["classes"] = split_class_names([keywords["classes"]]) or None
        directory = Path(args["model_repository"], args["model_version"], "bundle")
        self._model = load(directory, **keywords)
        self._model(sample_photos()[0])  # compiles the kernels before Triton reports readiness

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        return [self._process_request(request) for request in requests]

    def _process_request(self, request: Any) -> Any:
        elements = pb_utils.get_input_tensor_by_name(request, INPUT_NAME).as_numpy().ravel()
        try:
            parameters = parse_parameters(request.parameters() or "{}")
            parameters.pop("binary_data_output", None)
            options, mask_format = resolve_options(self._model, **parameters)
            # As bytes, so that an element is never read as a path on the server.
            images = [bytes(element) for element in elements]
            results = self._model.predict_batch(images, [options] * len(images))
        except MaskrtError as error:
            code = pb_utils.TritonError.INVALID_ARG
            return pb_utils.InferenceResponse(error=pb_utils.TritonError(str(error), code))
        image_outputs = [flatten_instances(instances, mask_format) for instances in results]
        tensors = []
        for name in get_output_names(self._model.gives_masks):
            datatype, shape = OUTPUTS[name]
            values = [value for outputs in image_outputs for value in outputs[name]]
            if datatype == "BYTES":
                array = np.array([value.encode() for value in values], object)
            else:
                array = np.array(values, DTYPES[datatype]).reshape(shape)
            tensors.append(pb_utils.Tensor(name, array))
        return pb_utils.InferenceResponse(tensors)
