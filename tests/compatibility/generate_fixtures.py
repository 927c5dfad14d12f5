"""Write data/0.1.0 with maskrt 0.1.0 (commit bfa30c1), whose internal modules this imports.

    PYTHONPATH=CHECKOUT/src:CHECKOUT/tests python generate_fixtures.py OUTPUT_DIRECTORY

The stored files represent what users hold, so never regenerate them with later code.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

import maskrt
from maskrt.core.manifest import Crf, Preprocessing, Salient, Tap
from maskrt.export.assemble import assemble
from maskrt.export.builder import Builder, tensor
from support.networks import colour_mdnn

SIDE = 48
BOXES = np.array([[5, 10, 40, 60], [50, 5, 95, 45], [45, 55, 90, 95]])  # xyxy, in per cent
CASES = [
    ("usd", {}),
    ("usd", {"conf": 0.05, "iou": 0.2, "max_instances": 8}),
    ("mdnn-boxes", {}),
    ("mdnn-boxes", {"count": 2}),
    ("mdnn-boxes", {"clustering": "spectral"}),
    ("mdnn-spectral", {}),
    ("mdnn-spectral", {"count": 3}),
]


def draw_ellipses(height, width, count):
    """A red, a green and a blue ellipse in the first `count` of BOXES."""
    image = np.full((height, width, 3), 20, np.uint8)
    y, x = (np.indices((height, width)) + 0.5) * 100 / np.array([height, width])[:, None, None]
    for channel, (left, top, right, bottom) in enumerate(BOXES[:count]):
        dx = (2 * x - left - right) / (right - left)
        dy = (2 * y - top - bottom) / (bottom - top)
        image[dx**2 + dy**2 < 1, channel] = 255
    return image


def write_usd_bundle(directory, images_directory, rng):
    """A seeded convolution with 16 anchors, exported in FP16 so that it has forms and checks."""
    op = Builder("seeded")

    def predict(channel_count):
        weights = rng.normal(0, 0.06, (channel_count, 3, 12, 12)).astype(np.float32)
        maps = op("Conv", "pixels", weights, strides=[12, 12])
        return op("Transpose", op("Reshape", maps, [0, channel_count, 16]), perm=[0, 2, 1])

    centres = np.indices((4, 4)).reshape(2, 16).T[:, ::-1] * 12.0 + 6
    op("Add", predict(4), np.hstack([centres - 11, centres + 11]), out="boxes")
    op("Sigmoid", op("Sub", op("Mul", predict(2), 4.0), 1.0), out="scores")
    op("Identity", predict(4), out="coefficients")
    widths = {"boxes": 4, "scores": 2, "coefficients": 4}
    outputs = [tensor(name, np.float32, ["n", 16, width]) for name, width in widths.items()]
    network = op.model("seeded", [tensor("pixels", np.float32, ["n", 3, SIDE, SIDE])], outputs)
    with tempfile.TemporaryDirectory() as temporary:
        onnx.save(network, Path(temporary, "net.onnx"))
        np.save(Path(temporary, "atoms.npy"), rng.normal(size=(4, 8, 8)).astype(np.float32))
        Path(temporary, "names.txt").write_text("cup\nsaucer\n")
        command = "-m maskrt export --onnx net.onnx --dictionary atoms.npy --names names.txt"
        options = ["--letterbox", "--precision", "fp16", "--calibration", images_directory]
        arguments = [sys.executable, *command.split(), *options, "-o", directory]
        subprocess.run(arguments, cwd=temporary, check=True)


def make_box_vote_bundle(rng):
    """A trunk and a head, as in the preset. Each colour votes for its box, with seeded noise."""
    trunk = Builder("trunk")
    pixels = trunk("Cast", "image", to=onnx.TensorProto.FLOAT, out="pixels")
    trunk("Transpose", pixels, perm=[0, 2, 3, 1], out="tap")
    head = Builder("head")
    planes = head("Transpose", "tap", perm=[0, 3, 1, 2])
    brightness = head("ReduceMax", planes, [1])
    head("Sigmoid", head("Mul", head("Sub", brightness, 128.0), 0.03), out="saliency")
    colours = head("Cast", head("Greater", planes, 128.0), to=onnx.TensorProto.FLOAT)
    votes = head("Conv", colours, BOXES.T[:, :, None, None].astype(np.float32))
    noise = rng.normal(0, 1.5, (4, SIDE, 1)), rng.normal(0, 1.5, (4, 1, SIDE))
    head("Add", head("Add", votes, noise[0]), noise[1], out="features")
    zeros = head("Mul", head("ReduceMax", brightness, [2, 3], keepdims=0), 0.0)
    head("Add", zeros, [[0.0, 0.1, 0.2, 0.6, 0.1]], out="counts")

    image = tensor("image", np.uint8, ["batch", 3, SIDE, SIDE])
    tap = tensor("tap", np.float32, ["batch", SIDE, SIDE, 3])
    outputs = [
        tensor("counts", np.float32, ["batch", 5]),
        tensor("saliency", np.float32, ["batch", 1, SIDE, SIDE]),
        tensor("features", np.float32, ["batch", 4, SIDE, SIDE]),
    ]
    return assemble(
        {"trunk": trunk.model("trunk", [image], [tap]), "head": head.model("head", [tap], outputs)},
        pipeline="mdnn",
        labels=("object",),
        preprocessing=Preprocessing(SIDE, SIDE),
        taps=(Tap("tap", "pixels", 1, SIDE, SIDE, 3),),
        salient=Salient(0, "boxes", Crf(iterations=3, appearance_weight=6, smoothness_weight=3)),
    )


def main(output_directory):
    rng = np.random.default_rng(0)
    images_directory = output_directory / "images"
    images_directory.mkdir(parents=True)
    Image.fromarray(draw_ellipses(90, 130, 3)).save(images_directory / "three.png")
    Image.fromarray(draw_ellipses(75, 41, 2)).save(images_directory / "two.png")
    write_usd_bundle(output_directory / "usd", images_directory, rng)
    make_box_vote_bundle(rng).write(output_directory / "mdnn-boxes")
    colour_mdnn(SIDE).write(output_directory / "mdnn-spectral")
    with (output_directory / "expected.jsonl").open("w") as file:
        for bundle, settings in CASES:
            model = maskrt.load(output_directory / bundle, "cpu", **settings)
            paths = sorted(images_directory.iterdir())
            results = {path.name: model(path).records() for path in paths}
            print(
                json.dumps({"bundle": bundle, "settings": settings, "results": results}), file=file
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
