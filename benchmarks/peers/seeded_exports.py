"""Writes ONNX files with Ultralytics' and RF-DETR's own exporters, from seeded weights.

The weights are calibrated on the frames to give about 10 objects of varied sizes and classes.
Usage: seeded_exports.py FRAMES_NPZ OUTPUT_DIRECTORY NAME...
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ultralytics_models import import_ultralytics

# The model's config, the input's side, and the arguments of `export`.
ULTRALYTICS_EXPORTS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "yolo11n-seg": ("yolo11n-seg", 640, {}),
    "yolo11n-seg-dynamic": ("yolo11n-seg", 640, {"dynamic": True}),
    "yolo11n-seg-nms": ("yolo11n-seg", 640, {"nms": True, "conf": 0.001, "iou": 0.5}),
    "yolo11n-seg-fp16": ("yolo11n-seg", 640, {"quantize": 16}),
    "yolo26n-seg": ("yolo26n-seg", 416, {"nms": False}),
    "yolo26n-seg-dynamic": ("yolo26n-seg", 416, {"nms": False, "dynamic": True}),
    "yolo26n-seg-dense": ("yolo26n-seg", 416, {}),
    "yolo26n-seg-640": ("yolo26n-seg", 640, {"nms": False}),
    "yolov8n-seg": ("yolov8n-seg", 320, {}),
}
_CONF_LOGIT = float(np.log(0.25 / 0.75))


def standardize_output(layer: Any, features: torch.Tensor, std: float, mean: Any = 0) -> Any:
    """Scale `layer` so that each channel of its output for `features` has `std` and `mean`."""
    layer.bias.zero_()
    outputs = layer(features).movedim(1 if layer.weight.ndim == 4 else -1, 0).flatten(1)
    gain = std / outputs.std(1)
    layer.weight *= gain.reshape(-1, *[1] * (layer.weight.ndim - 1))
    layer.bias += mean - outputs.mean(1) * gain
    return layer(features)


def record_inputs(layers: list[Any], run_model: Any) -> dict[Any, torch.Tensor]:
    inputs: dict[Any, torch.Tensor] = {}
    hooks = [
        layer.register_forward_pre_hook(lambda layer, args: inputs.update({layer: args[0]}))
        for layer in layers
    ]
    run_model()
    for hook in hooks:
        hook.remove()
    return inputs


def calibrate_yolo(network: Any, frames: np.ndarray, side: int) -> None:
    from ultralytics.data.augment import LetterBox

    boxed = np.stack([LetterBox(side)(image=frame) for frame in frames])
    pixels = torch.from_numpy(boxed).permute(0, 3, 1, 2) / 255
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            # Near-linear activations: a random network is otherwise chaotic, as no trained one is.
            layer.momentum = 1
            layer.weight.fill_(0.4)
            layer.bias.fill_(0.6)
        elif isinstance(layer, torch.nn.ConvTranspose2d):
            # Equal taps: random ones make every mask a checkerboard.
            layer.weight.copy_(layer.weight.mean((2, 3), keepdim=True))
    head = network.model[-1]
    branches = {
        name: [level[-1] for level in branch]
        for name, branch in head.named_children()
        if name.endswith(("cv2", "cv3", "cv4"))
    }
    layers = [layer for branch in branches.values() for layer in branch]
    inputs = record_inputs(layers, lambda: network.train()(pixels))
    for name, branch in branches.items():
        for level, layer in enumerate(branch):
            if name.endswith("cv2") and head.reg_max == 1:
                standardize_output(layer, inputs[layer], std=0.8, mean=3.5)
            elif name.endswith("cv2"):
                slope = -0.3 * torch.arange(head.reg_max).repeat(4)
                standardize_output(layer, inputs[layer], std=1, mean=slope)
            elif name.endswith("cv4"):
                standardize_output(layer, inputs[layer], std=1)
            else:
                best = standardize_output(layer, inputs[layer], std=1.5).amax(1).flatten()
                count = len(frames) * ((3, 4, 3) if "one2one" in name else (4, 6, 5))[level]
                layer.bias += _CONF_LOGIT - best.topk(min(count, len(best))).values[-2:].mean()
    network.eval()


def export_ultralytics(name: str, frames: np.ndarray, directory: Path) -> Path:
    config, side, arguments = ULTRALYTICS_EXPORTS[name]
    yolo = import_ultralytics(directory)
    model = yolo(f"{config}.yaml")
    calibrate_yolo(model.model, frames, side)
    model.model.pt_path = str(directory / f"{name}.pt")  # the exporter writes beside it
    return Path(model.export(format="onnx", imgsz=side, device="cpu", **arguments))


def export_rfdetr(name: str, frames: np.ndarray, directory: Path) -> Path:
    import rfdetr

    variant = rfdetr.RFDETRSegNano if "seg" in name else rfdetr.RFDETRNano
    model = variant(pretrain_weights=None, device="cpu")
    network = model.model.model.eval()
    # Equal queries: results otherwise depend on the order of proposals whose scores nearly tie.
    network.query_feat.weight.copy_(network.query_feat.weight[:1].clone())
    layer = network.class_embed
    features = record_inputs([layer], lambda: model.predict(frames[0], threshold=1.0))[layer]
    features = features.reshape(-1, *features.shape[-2:])[-1]  # the last decoder layer's queries
    logits = standardize_output(layer, features.clone(), std=1.5)
    layer.bias += _CONF_LOGIT - logits.flatten().topk(11).values[-2:].mean()
    # The queries' reference boxes start as zeros, which would make every box the same.
    network.bbox_embed.layers[-1].weight.normal_(std=0.3)
    network.bbox_embed.layers[-1].bias[2:] = 1.5
    return Path(model.export(str(directory), verbose=False))


def main() -> None:
    frames = np.load(sys.argv[1])["frames"]
    for name in sys.argv[3:]:
        torch.manual_seed(0)
        export = export_rfdetr if name.startswith("rfdetr") else export_ultralytics
        with tempfile.TemporaryDirectory(dir=sys.argv[2]) as directory, torch.no_grad():
            export(name, frames, Path(directory)).rename(Path(sys.argv[2], f"{name}.onnx"))


if __name__ == "__main__":
    main()
