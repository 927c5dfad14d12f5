"""Imports a Transformers object detector, with its preprocessing and labels."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath
from maskrt.core.manifest import MAX_INPUT_SIDE, Origin
from maskrt.export.graph.builder import OPSET
from maskrt.export.importers.input_format import UNIT_RANGE, Size
from maskrt.export.importers.onnx_detector import import_detector
from maskrt.runtime.bundle import Bundle


class _LogitsAndBoxes(torch.nn.Module):
    def __init__(self, detector: torch.nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = self.detector(pixel_values=pixel_values)
        return outputs.logits, outputs.pred_boxes


def import_hugging_face(
    model_name: str, names: StrPath | None = None, size: Size | None = None
) -> Bundle:
    """`model_name` is a model on the Hugging Face Hub, or a directory from `save_pretrained`."""
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(
            model_name, trust_remote_code=False
        )
        detector, loading_info = transformers.AutoModelForObjectDetection.from_pretrained(
            model_name,
            trust_remote_code=False,
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
    except Exception as error:  # the hub's, the file system's and its own share no base class
        raise MaskrtError(
            f"cannot load {model_name} as a Transformers object detector: {_summarize(error)}"
        ) from error
    if missing_keys := loading_info["missing_keys"]:  # Transformers initialises them randomly
        raise MaskrtError(f"{model_name} has no weights for {min(missing_keys)}")
    size = size or _get_input_size(processor)
    if not 0 < min(size) <= max(size) <= MAX_INPUT_SIDE:
        raise MaskrtError(f"each side of --size must be from 1 to {MAX_INPUT_SIDE}, got {size}")
    mean, std = _get_normalization(processor)
    labels = [detector.config.id2label[index] for index in range(detector.config.num_labels)]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.onnx")
        logit_count = _export_onnx(model_name, detector, size, path)
        bundle = import_detector(
            path,
            names or labels,
            mean=mean,
            std=std,
            layout="detr" if logit_count == len(labels) + 1 else "detr-sigmoid",
            tensors=["pred_boxes", "logits"],
        )
    origins = (Origin(name=Path(model_name).name if Path(model_name).is_dir() else model_name),)
    return bundle.replace_manifest_fields(origins=origins)


def _export_onnx(model_name: str, detector: torch.nn.Module, size: Size, path: Path) -> int:
    """Write `detector` to `path`, and return the number of logits for each query."""
    module, pixels = _LogitsAndBoxes(detector).eval(), torch.zeros(1, 3, *size)
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # tracing warns at every shape that becomes a constant
            logits, _ = module(pixels)
            torch.onnx.export(
                module,
                (pixels,),
                path,
                input_names=["pixel_values"],
                output_names=["logits", "pred_boxes"],
                opset_version=OPSET,
                dynamo=False,
            )
    except Exception as error:
        raise MaskrtError(
            f"cannot export {model_name} to ONNX at {size[1]}x{size[0]}: {_summarize(error)}"
        ) from error
    return logits.shape[-1]


def _get_input_size(processor: Any) -> Size:
    """A processor that keeps the aspect ratio has no one size, so its shorter side is squared."""
    size = dict(processor.size)
    for keys in (("height", "width"), ("max_height", "max_width"), ("shortest_edge",) * 2):
        if size.get(keys[0]) and size.get(keys[1]):
            return size[keys[0]], size[keys[1]]
    raise MaskrtError(f"the image processor's size is {size}; choose one with --size")


def _get_normalization(processor: Any) -> tuple[list[float], list[float]]:
    """Return the mean and std for pixels in 0..1."""
    mean, std = UNIT_RANGE.mean, UNIT_RANGE.std
    if processor.do_normalize:
        mean, std = processor.image_mean, processor.image_std
    scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    return (np.broadcast_to(mean, 3) / scale).tolist(), (np.broadcast_to(std, 3) / scale).tolist()


def _summarize(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
