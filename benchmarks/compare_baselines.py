"""Compares maskrt with OpenCV 4 DNN, Ultralytics, and pydensecrf with scikit-image, on the CPU.

Each baseline is installed in its own virtual environment on first use, and runs in its own process.
Ultralytics takes about 6 GB. The frames are the first images in a directory in which the first
model detects 9 to 11 objects after they are resized to 1080p. The other models and Ultralytics get
the thresholds that give the same counts.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import venv
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from peers.classic_stack import CLUSTER_COUNT, make_stage_jobs
from PIL import Image
from tabulate import tabulate
from timing import describe_machine, make_timer, run_interleaved

import maskrt
from maskrt import kernels
from maskrt.core.files import get_cache_directory
from maskrt.export.presets.definitions import PRESET_DEFINITIONS
from maskrt.media.datasets.coco import read_dataset
from maskrt.media.file_discovery import find_images
from maskrt.media.images import read_image

PEERS = {
    "opencv_dnn": "opencv-python-headless==4.14.*",
    "ultralytics_seg": "ultralytics==8.4.277 torch==2.14.1 torchvision==0.29.1 onnx onnxslim "
    "onnxscript onnxruntime==1.32.*",
    "classic_stack": "pydensecrf2 scikit-image scikit-learn scipy pytest",
}
YOLO26_AP = "mask 33.9 (published: at 640, on all of val2017)"

# Keyed by "INPUT NAME"; each runs once and returns milliseconds.
Timers = dict[str, Callable[[], float]]


def create_environment(directory: Path, requirements: str) -> Path:
    """Install `requirements` in a virtual environment, and return its Python executable."""
    python = directory / ("Scripts" if os.name == "nt" else "bin") / "python"
    marker_path = directory / "requirements.txt"
    if not (marker_path.exists() and marker_path.read_text() == requirements):
        venv.create(directory, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *requirements.split()], check=True)
        marker_path.write_text(requirements)
    return python


@contextmanager
def start_peer(name: str, args: argparse.Namespace, directory: Path) -> Iterator[Timers]:
    python = args.python or create_environment(args.environments.absolute() / name, PEERS[name])
    script = Path(__file__).resolve().with_name("peers") / f"{name}.py"
    command = [python, script, directory, str(os.cpu_count())]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=directory) as process:

        def run_job(job: str) -> float:
            print(job, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        handshake = json.loads(process.stdout.readline() or sys.exit(f"{name} did not start"))
        print("; ".join(handshake["versions"]))
        yield {job: partial(run_job, job) for job in handshake["jobs"]}


def measure_mean_times(timers: Mapping[str, Callable[[], float]], args: argparse.Namespace) -> dict:
    """Return, for each job name, the mean over the inputs of the median time."""
    by_name = defaultdict(list)
    ordered = dict(sorted(timers.items(), key=lambda item: int(item[0].split()[0])))
    for job, ms in run_interleaved(ordered, args.rounds, 3).items():
        by_name[job.partition(" ")[2]].append(ms)
    return {name: statistics.mean(times) for name, times in by_name.items()}


def read_resized_images(directory: Path, size: tuple[int, int]) -> Iterator[np.ndarray]:
    for path, _ in find_images([directory]):
        yield np.array(Image.fromarray(read_image(path)).resize(size, Image.Resampling.BILINEAR))


def describe_accuracy(name: str, args: argparse.Namespace) -> dict[str, str]:
    """Return the "box" and "mask" AP of a maskrt model, if there are annotations."""
    if not args.annotations:
        return {}
    from maskrt.benchmarks.coco import evaluate_coco

    model = maskrt.load(name, "cpu", conf=0.005)
    metrics = evaluate_coco(model, read_dataset(args.images, args.annotations, model.labels))
    return {kind: f"{kind} {100 * metrics[kind]['ap']:.1f}" for kind in ("box", "mask")}


def compare_detectors(args: argparse.Namespace, directory: Path, names: list[str]) -> None:
    model_names = args.model or ["usd-yolox-nano", "usd-yolov4-tiny"]
    models = {name: maskrt.load(name, "cpu") for name in model_names}
    first_model = models[model_names[0]]
    candidates = (
        frame
        for frame in read_resized_images(args.images, (1920, 1080))
        if 9 <= len(first_model(frame)) <= 11
    )
    frames = list(islice(candidates, args.inputs)) or sys.exit("no image has 9 to 11 detections")
    counts = [len(instances) for instances in first_model(frames)]
    exports = str(args.exports.absolute())
    np.savez(directory / "frames.npz", frames=frames, counts=counts, export_directory=exports)
    for suffix in ("cfg", "weights"):
        shutil.copy(
            getattr(PRESET_DEFINITIONS["usd-yolov4-tiny"], suffix).fetch(),
            directory / f"net.{suffix}",
        )

    timers = {}
    for index, (frame, count) in enumerate(zip(frames, counts, strict=True)):
        for name, model in models.items():
            conf = float(model(frame, conf=0.001).scores[count - 1 : count + 1].mean())
            predict = partial(model, frame, conf=conf)
            timers[f"{index} {name}"] = make_timer(predict)
            timers[f"{index} {name}, then dense masks"] = make_timer(
                lambda predict=predict: predict().masks.dense()
            )
    with ExitStack() as stack:
        for name in names:
            timers |= stack.enter_context(start_peer(name, args, directory))
        times = measure_mean_times(timers, args)
    accuracies = {name: describe_accuracy(name, args) for name in {*models, "usd-yolov4-tiny"}}
    aps = {name: ", ".join(accuracy.values()) for name, accuracy in accuracies.items()}
    # OpenCV runs the same network as usd-yolov4-tiny.
    aps |= {"YOLO26n-seg": YOLO26_AP, "OpenCV DNN": accuracies["usd-yolov4-tiny"].get("box", "")}
    rows = [
        [job, ms, *(f"{ms / times[name]:.2f}x" for name in models), aps.get(job.split(",")[0])]
        for job, ms in times.items()
    ]
    title = f"1080p, {statistics.mean(counts):.1f} objects"
    headers = [title, "ms", *(f"over {name}" for name in models), "AP"]
    print(tabulate(rows, headers, floatfmt=".1f"), end="\n\n")


def compare_mdnn_postprocessing(args: argparse.Namespace, directory: Path) -> None:
    """Time the paper's stages, with its settings, on the preset's saliency maps."""
    pipeline = maskrt.load(args.salient, "cpu").pipeline
    for index, image in enumerate(
        islice(read_resized_images(args.images, (340, 340)), args.inputs)
    ):
        saliency = pipeline.infer([image])["saliency"][0, 0]
        saliency = np.array(Image.fromarray(saliency).resize((340, 340), Image.Resampling.BILINEAR))
        region = saliency >= np.median(saliency)  # non-empty for any image
        masked_image = image * region[..., None]
        labels = np.where(region, kernels.slic(masked_image), -1)
        features = np.random.default_rng(0).random((256, 340, 340), np.float32)
        means, positions, sizes = kernels.superpixel_means(features, labels, 501)
        inputs = {"means": means[sizes > 0], "positions": positions[sizes > 0]}
        inputs["weights"] = kernels.affinity(**inputs).astype(np.float64)
        inputs["rows"] = kernels.smallest_eigenvectors(inputs["weights"], CLUSTER_COUNT)[1]
        inputs |= {
            "image": image,
            "saliency": saliency,
            "masked_image": masked_image,
            "labels": labels,
        }
        np.savez(directory / f"salient{index}.npz", **inputs)
    stack = {
        "CRF": kernels.dense_crf,
        "SLIC": kernels.slic,
        "Means of 256 features": partial(kernels.superpixel_means, count=501),
        "Affinity": kernels.affinity,
        "Eigenvectors": kernels.smallest_eigenvectors,
        "k-means": kernels.fractile_kmeans,
        "cluster": kernels.cluster_region,
    }
    timers = {
        job: make_timer(run_job) for job, run_job in make_stage_jobs(directory, stack).items()
    }
    with start_peer("classic_stack", args, directory) as peer_timers:
        times = measure_mean_times(
            timers | {f"{job} (peer)": run_job for job, run_job in peer_timers.items()}, args
        )
    pairs = ((name, ms, times[f"{name} (peer)"]) for name, ms in times.items() if "(" not in name)
    rows = [
        [name, maskrt_ms, peer_ms, f"{peer_ms / maskrt_ms:.1f}x"]
        for name, maskrt_ms, peer_ms in pairs
    ]
    print(
        tabulate(rows, ["MDNN at 340x340", "maskrt, ms", "peers, ms", "speed-up"], floatfmt=".2f")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model", action="append", help="a USD preset or bundle; repeatable")
    parser.add_argument("--annotations", type=Path, help="a COCO file, to measure AP as well")
    parser.add_argument("--python", type=Path, help="the peers' Python; the default installs them")
    parser.add_argument("--exports", type=Path, default=get_cache_directory() / "peers/exports")
    parser.add_argument("--salient", default="mdnn", help="the MDNN preset or bundle")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--environments", type=Path, default=get_cache_directory() / "peers")
    parser.add_argument("--inputs", type=int, default=4, help="the number of images")
    parser.add_argument("--rounds", type=int, default=4, help="each times every job three times")
    args = parser.parse_args()
    print(describe_machine("onnxruntime", "numba"))
    with tempfile.TemporaryDirectory() as directory:
        if detectors := [name for name in args.peers if name != "classic_stack"]:
            compare_detectors(args, Path(directory), detectors)
        if "classic_stack" in args.peers:
            compare_mdnn_postprocessing(args, Path(directory))


if __name__ == "__main__":
    main()
