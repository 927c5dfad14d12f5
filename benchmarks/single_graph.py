"""Compares a single graph with `maskrt.load` on the same images: results, then time.

    python benchmarks/single_graph.py MODEL IMAGES [--python BARE_PYTHON] [--device cuda]

With --python, the compared outputs come from that interpreter, which needs only ONNX Runtime.
"""

import argparse
import runpy
import subprocess
import sys
import tempfile
from itertools import cycle
from pathlib import Path

import numpy as np
import onnxruntime
from timing import describe_machine, time_interleaved

import maskrt
from maskrt.api import open_bundle
from maskrt.export.deployment.single_graph import GraphOptions, build_single_graph
from maskrt.media.images import read_image
from maskrt.runtime.static_shapes import fix_input_size

CLIENT = runpy.run_path(str(Path(__file__).parents[1] / "examples/single_graph/client.py"))
# Runs batches of 1, 2, 3, ... images.
RUN_GRAPH = """
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
images = np.load("images.npy")
stops = np.arange(1, len(images)).cumsum()
batches = np.split(images, stops[stops < len(images)] if session.get_inputs()[0].shape[0] != 1
                   else len(images))
outputs = zip(*(session.run(None, {"image": batch}) for batch in batches))
names = (output.name for output in session.get_outputs())
np.savez("outputs.npz", **dict(zip(names, map(np.concatenate, outputs))))
"""


def compare_results(
    model: maskrt.Model, client: object, images: list[np.ndarray], python: str, directory: Path
) -> None:
    # maskrt's own resize, so that the figures show the graph's differences and not OpenCV's.
    inputs = np.concatenate([model.pipeline.prepare([image]) for image in images])
    np.save(directory / "images.npy", inputs)
    subprocess.run([python, "-I", "-c", RUN_GRAPH], cwd=directory, check=True)
    outputs = dict(np.load(directory / "outputs.npz"))
    box_errors, mask_ious, mismatch_count = [], [], 0
    for index, (image, expected) in enumerate(zip(images, model(images), strict=True)):
        size = image.shape[:2]
        actual = list(client.decode({name: array[index] for name, array in outputs.items()}, size))
        if [instance.class_id for instance in actual] != expected.class_ids.tolist():
            mismatch_count += 1
            continue
        for instance, other in zip(actual, expected, strict=True):
            first, second = CLIENT["paste_mask"](instance, size), other.masks.dense()[0]
            box_errors.append(np.abs(instance.box - other.boxes[0]).max())
            mask_ious.append(((first & second).sum() + 1) / ((first | second).sum() + 1))
    print(
        f"{len(images)} images ({(outputs['counts'] == 0).sum()} empty, {mismatch_count} with "
        f"other instances), {len(mask_ious)} instances: "
        f"largest box error {max(box_errors):.4f} px; "
        f"mask IoU mean {np.mean(mask_ious):.4f}, minimum {min(mask_ious):.4f}, "
        f"{np.sum(np.less(mask_ious, 0.97))} below 0.97"
    )


def compare_times(model: maskrt.Model, client: object, images: list[np.ndarray]) -> None:
    model_images, client_images = cycle(images), cycle(images)
    inputs = cycle([client.resize(image)[None] for image in images])
    jobs = {
        "maskrt.load": lambda: model(next(model_images)),
        "the graph": lambda: client.session.run(None, {"image": next(inputs)}),
        "the graph with the client": lambda: client.segment([next(client_images)]),
    }
    times = time_interleaved(jobs, rounds=5, runs=max(len(images) // 5 - 1, 1))
    for name, milliseconds in times.items():
        print(f"{name}: {milliseconds:.1f} ms, {milliseconds / times['maskrt.load']:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", type=Path)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--max-instances", type=int, default=16)
    parser.add_argument("--mask-size", type=int)
    parser.add_argument("--image-count", type=int, default=50)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", choices=["results", "time"])
    arguments = parser.parse_args()
    paths = sorted(arguments.images.iterdir())[: arguments.image_count - 2]
    images = [read_image(path) for path in paths]
    for index, level in (0, 0), (len(images) // 2, 200):  # images with no object
        images.insert(index, np.full((480, 640, 3), level, np.uint8))

    bundle = fix_input_size(open_bundle(arguments.model))
    limit = arguments.max_instances
    options = GraphOptions(
        max_instances=limit, mask_size=arguments.mask_size, device=arguments.device
    )
    graph = build_single_graph(bundle, options).SerializeToString()
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = arguments.threads
    client = CLIENT["Client"](onnxruntime.InferenceSession(graph, session_options))
    print(describe_machine("onnxruntime"))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "model.onnx").write_bytes(graph)
        bundle.write(directory / "bundle")  # at the graph's input size
        model = maskrt.load(
            directory / "bundle", "cpu", max_instances=limit, threads=arguments.threads
        )
        if arguments.only != "time":
            compare_results(model, client, images, arguments.python, directory)
        if arguments.only != "results":
            compare_times(model, client, images)


if __name__ == "__main__":
    main()
