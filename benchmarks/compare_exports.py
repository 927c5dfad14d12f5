"""Compares maskrt with Ultralytics and RF-DETR on the same ONNX files: boxes, masks and speed.

The files come from each package's own exporter, with seeded weights. `agreement` uses the images at
their own sizes and four of them at 1080p; `speed` uses those four. Each image gets the threshold at
which the peer gives 10 objects. `transformers` compares `export --hf` with the PyTorch model.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from compare_baselines import Timers, create_environment, measure_mean_times
from PIL import Image
from tabulate import tabulate
from timing import describe_machine, make_timer

import maskrt
from maskrt.core.files import get_cache_directory
from maskrt.core.threads import get_cpu_count
from maskrt.core.tracing import Tracer
from maskrt.media.file_discovery import find_images
from maskrt.media.images import read_image
from maskrt.runtime.model import Model

REQUIREMENTS = "ultralytics==8.4.277 rfdetr==1.14.0 onnx onnxslim onnxscript onnxruntime==1.32.*"
PEERS_DIRECTORY = Path(__file__).resolve().with_name("peers")
AGREEMENT_MODELS = (
    "yolo11n-seg yolo11n-seg-dynamic yolo11n-seg-nms yolo11n-seg-fp16 yolo26n-seg "
    "yolo26n-seg-dynamic yolo26n-seg-dense yolov8n-seg rfdetr-seg-nano"
).split()
IOU = 0.5


def resize_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.array(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR))


def read_images(directory: Path) -> Iterator[np.ndarray]:
    return (read_image(path) for path, _ in find_images([directory]))


def export_missing_models(args: argparse.Namespace, frames: list[np.ndarray]) -> None:
    if names := [name for name in args.models if not (args.exports / f"{name}.onnx").exists()]:
        args.exports.mkdir(parents=True, exist_ok=True)
        np.savez(frames_path := args.exports / "frames.npz", frames=frames)
        script = PEERS_DIRECTORY / "seeded_exports.py"
        subprocess.run([args.python, script, frames_path, args.exports, *names], check=True)


@contextmanager
def start_peer(
    args: argparse.Namespace, path: Path, images: list[np.ndarray]
) -> Iterator[tuple[list[dict], Timers]]:
    """Yield the peer's instances for each image, and its timers."""
    with tempfile.TemporaryDirectory() as directory:
        np.savez(Path(directory, "images.npz"), *images)
        Path(directory, "model.json").write_text(json.dumps(str(path.resolve())))
        script = PEERS_DIRECTORY / "exported_models.py"
        command = [args.python, script, directory, str(get_cpu_count())]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:

            def run_job(job: str) -> float:
                print(job, file=process.stdin, flush=True)
                return float(process.stdout.readline())

            handshake = json.loads(process.stdout.readline() or sys.exit("the peer did not start"))
            print(f"{path.name}: {'; '.join(handshake['versions'])}", flush=True)
            expected = [np.load(Path(directory, f"expected{i}.npz")) for i in range(len(images))]
            yield expected, {job: partial(run_job, job) for job in handshake["jobs"]}


def compare_instances(model: Model, images: list[np.ndarray], expected: list[dict]) -> dict:
    """Pair each of the peer's instances with maskrt's nearest box of the same class."""
    errors, ious, extra_count = [], [], 0
    for image, peer in zip(images, expected, strict=True):
        conf = float(peer["conf"])
        actual = model(image, conf=0.9 * conf)  # so that a score at the threshold still pairs
        distances = np.abs(peer["boxes"][:, None] - actual.boxes).max(2)
        distances[peer["class_ids"][:, None] != actual.class_ids] = np.inf
        nearest = distances.argmin(1)
        errors += distances.min(1).tolist()
        extra_count += len(set(np.flatnonzero(actual.scores > conf)) - set(nearest))
        if "masks" in peer:
            pairs = zip(peer["masks"], actual[nearest].masks.dense(), strict=True)
            ious += [(a & b).sum() / (a | b).sum() if (a | b).any() else 1 for a, b in pairs]
    figures = {
        "objects": len(errors),
        "boxes within 1 px, %": 100 * np.mean(np.array(errors) <= 1),
        "median error, px": np.median(errors),
        "largest, px": max(errors),
        "only in maskrt": extra_count,
    }
    if ious:
        figures["masks at IoU 0.9, %"] = 100 * np.mean(np.array(ious) >= 0.9)
        figures["mean IoU"] = np.mean(ious)
    return figures


def measure_speed(
    args: argparse.Namespace, model: Model, frames: list, expected: list[dict], timers: Timers
) -> None:
    spans = defaultdict(list)
    for index, (frame, peer) in enumerate(zip(frames, expected, strict=True)):
        predict = partial(model, frame, conf=float(peer["conf"]))
        timers[f"{index} maskrt"] = make_timer(predict)
        timers[f"{index} maskrt, then dense masks"] = make_timer(
            lambda predict=predict: predict().masks.dense()
        )
        for _ in range(4):
            with Tracer() as tracer:
                spans["total"].append(make_timer(predict)())
            spans["outside"].append(spans["total"][-1] - tracer.totals_ms()["network"])
    times = measure_mean_times(timers, args)
    rows = [
        [name, ms, ms / times["maskrt, then dense masks" if "dense" in name else "maskrt"]]
        for name, ms in times.items()
    ]
    print(tabulate(rows, ["1080p, 10 objects", "ms", "over maskrt's same form"], floatfmt=".2f"))
    outside, total = (statistics.median(spans[name]) for name in ("outside", "total"))
    print(f"maskrt outside the network: {outside:.2f} ms, {outside / total:.1%}\n", flush=True)


def compare_transformers(name: str, images: list[np.ndarray]) -> list[dict]:
    import torch
    import transformers

    from maskrt.export.importers.hugging_face import import_hugging_face

    model = Model(import_hugging_face(name), "cpu")
    size = {key: getattr(model.manifest.preprocessing, key) for key in ("height", "width")}
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    detector = transformers.AutoModelForObjectDetection.from_pretrained(name)

    def predict(image: np.ndarray) -> dict:
        with torch.no_grad():
            outputs = detector(processor(image, size=size, return_tensors="pt")["pixel_values"])
        conf = model.manifest.default_conf
        (result,) = processor.post_process_object_detection(outputs, conf, [image.shape[:2]])
        boxes = result["boxes"].numpy().clip(0, image.shape[1::-1] * 2)
        return {"conf": conf, "boxes": boxes, "class_ids": result["labels"].numpy()}

    resized = [resize_image(image, (size["width"], size["height"])) for image in images]
    return [
        {"model": f"{name}, {label}"} | compare_instances(model, inputs, list(map(predict, inputs)))
        for label, inputs in (("at the input size", resized), ("at their own sizes", images))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["agreement", "speed", "transformers"])
    parser.add_argument("images", type=Path)
    parser.add_argument(
        "--models", nargs="+", help="names in peers/seeded_exports.py, or the Hub's"
    )
    parser.add_argument("--python", type=Path, help="the peers' Python; the default installs them")
    parser.add_argument("--exports", type=Path, default=get_cache_directory() / "peers/exports")
    parser.add_argument("--inputs", type=int, default=12, help="the number of images")
    parser.add_argument("--rounds", type=int, default=3, help="each times every job three times")
    args = parser.parse_args()
    print(describe_machine("onnxruntime", "numba"))
    images = list(islice(read_images(args.images), args.inputs))
    rows = []
    if args.job == "transformers":
        for name in args.models or ["facebook/detr-resnet-50"]:
            rows += compare_transformers(name, images)
    else:
        wide = (image for image in read_images(args.images) if image.shape[1] > 1.3 * len(image))
        frames = [resize_image(image, (1920, 1080)) for image in islice(wide, 4)]
        args.models = args.models or (["yolo11n-seg"] if args.job == "speed" else AGREEMENT_MODELS)
        args.python = args.python or create_environment(args.exports.parent / "env", REQUIREMENTS)
        export_missing_models(args, frames)
        for name in args.models:
            model = maskrt.load(path := args.exports / f"{name}.onnx", "cpu", iou=IOU)
            inputs = {name: frames if args.job == "speed" else frames + images}
            spec = model.manifest.preprocessing
            if args.job == "agreement" and not spec.letterbox:
                # RF-DETR resizes in floating point, and maskrt in 8 bits.
                resized = [resize_image(image, (spec.width, spec.height)) for image in images]
                inputs[f"{name}, at the input size"] = resized
            for label, batch in inputs.items():
                with start_peer(args, path, batch) as (expected, timers):
                    rows.append({"model": label} | compare_instances(model, batch, expected))
                    if args.job == "speed":
                        measure_speed(args, model, batch, expected, timers)
    print(tabulate(rows, "keys", floatfmt=".3f"))


if __name__ == "__main__":
    main()
