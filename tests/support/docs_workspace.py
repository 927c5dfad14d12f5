"""Tiny files under the names that the commands in the docs use."""

import json
import shutil
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from PIL import Image

from maskrt.cli import cli
from support.clips import write_clip
from support.darknet import write_darknet
from support.discs import write_dataset
from support.networks import write_red_box_network
from support.tiny_detector import write_onnx_detector

PRESET_BUNDLES = {"usd-yolov4-tiny": "tiny-usd", "usd-yolox-nano": "tiny-coco", "mdnn": "tiny-mdnn"}
_MDNN_BUNDLE = Path(__file__).parents[1] / "compatibility/data/0.1.0/mdnn-boxes"


def write_workspace(directory):
    for name in "train", "val":
        (directory / name).mkdir()
        write_dataset(directory / name, 12 if name == "train" else 2)
        (directory / name / "set.json").rename(directory / f"{name}.json")
    for path in (directory / "val").iterdir():  # tiny-usd detects red boxes
        image = Image.open(path)
        image.paste("red", (10, 20, 50, 60))
        image.save(path)
    for name in "photos", "frames":
        shutil.copytree(directory / "val", directory / name)
    boxes = json.loads((directory / "val.json").read_text())
    for annotation in boxes["annotations"]:
        del annotation["segmentation"]
    (directory / "boxes.json").write_text(json.dumps(boxes))
    (directory / "masks").mkdir()
    for path in (directory / "photos").iterdir():
        mask = np.asarray(Image.open(path)).max(axis=2) > 100
        Image.fromarray(mask).save(directory / "masks" / path.name)
    Image.open(directory / "val/0.png").save(directory / "photo.jpg")
    write_clip(directory / "clip.mp4", 2)

    write_onnx_detector(directory / "my.onnx")
    for path in write_darknet(directory).values():
        path.rename(path.with_stem("my"))
    paths = write_red_box_network(directory)  # net.onnx and atoms.npy
    options = ["--onnx", paths["network"], "--dictionary", paths["dictionary"]]
    (directory / "coco.names").write_text("car\nperson\n")
    for names, bundle in ("my.names", "tiny-usd"), ("coco.names", "tiny-coco"):
        arguments = [*options, "--names", directory / names, "-o", directory / bundle]
        result = CliRunner().invoke(cli, ["export", *map(str, arguments)])
        assert result.exit_code == 0, result.output
    for name in "my-bundle", "my-int8":
        shutil.copytree(directory / "tiny-usd", directory / name)
    shutil.copytree(_MDNN_BUNDLE, directory / "tiny-mdnn")
    return directory
