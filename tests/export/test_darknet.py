"""Compares imported networks with OpenCV 4's importer for the same Darknet files."""

import json
import re

import cv2
import numpy as np
import onnx
import pytest

from maskrt.export.importers.darknet import import_darknet
from maskrt.export.importers.darknet.layers import read_network
from maskrt.export.importers.darknet.stages import find_stage_ends
from maskrt.media.images import read_image, sample_photos
from maskrt.runtime.engines.onnx_runtime import CpuEngine
from maskrt.runtime.model import Model
from support.darknet import SMALL_CFG, write_darknet
from support.shared import get_shared_path

CFGS = [
    *(f"darknet/yolov3{suffix}.cfg" for suffix in ("", "-spp", "-tiny")),
    *(f"darknet/yolov4{suffix}.cfg" for suffix in ("", "-csp", "-p5", "-tiny-3l", "x-mish")),
    "darknet/yolov7-tiny.cfg",
    "weights/yolov4-tiny.cfg",
    "weights/yolo-fastest-1.1.cfg",
]


def import_published_weights(name):
    return import_darknet(
        get_shared_path(f"weights/{name}.cfg"), get_shared_path(f"weights/{name}.weights")
    )


@pytest.mark.parametrize("name", ["yolov4-tiny", "yolo-fastest-1.1"])
@pytest.mark.parametrize(
    ("resizer", "score_tolerance", "box_tolerance"), [("opencv", 0.005, 0.5), ("maskrt", 0.04, 3)]
)
def test_published_weights_give_the_expected_candidates(
    name, resizer, score_tolerance, box_tolerance
):
    model = Model(import_published_weights(name))
    size = model.manifest.preprocessing.width, model.manifest.preprocessing.height
    for file, expected in json.loads(
        get_shared_path("weights/expected-candidates.json").read_text()
    )[name].items():
        image = read_image(get_shared_path("data/coco/val") / file)
        outputs = model.pipeline.detect(
            [cv2.resize(image, size) if resizer == "opencv" else image]
        ).maps
        boxes = outputs["boxes"][0] * np.tile(np.divide(image.shape[1::-1], size), 2)
        scores = outputs["scores"][0]
        matched = set()
        for candidate in expected:
            distances = np.abs(boxes - candidate["xyxy"]).max(axis=1)
            index = distances.argmin()
            assert distances[index] <= box_tolerance
            assert scores[candidate["class_id"], index] == pytest.approx(
                candidate["score"], abs=score_tolerance
            )
            matched.add(index)
        assert set(np.flatnonzero(scores.max(axis=0) > 0.3 + score_tolerance)) <= matched


def assert_matches_opencv(cfg, directory, height, width):
    files = write_darknet(directory, cfg)
    bundle = import_darknet(files["cfg"], files["weights"], size=(height, width))
    channel_count = bundle.manifest.preprocessing.channels
    images = [cv2.resize(read_image(path), (width, height)) for path in sample_photos()[:2]]
    batch = np.ascontiguousarray(np.stack(images).transpose(0, 3, 1, 2)[:, :channel_count])
    actual = CpuEngine(bundle.graph("detector"))({"image": batch})

    # OpenCV zeroes scores under a threshold unless thresh=0.
    files["cfg"].write_text(cfg.replace("[yolo]", "[yolo]\nthresh=0"))
    net = cv2.dnn.readNetFromDarknet(str(files["cfg"]), str(files["weights"]))
    files["weights"].unlink()
    net.setInput(batch / np.float32(255))
    levels = net.forward(
        sorted(net.getUnconnectedOutLayersNames(), key=lambda n: int(n.split("_")[1]))
    )
    anchor_count = re.search(r"\nmask\s*=(.*)", cfg)[1].count(",") + 1
    # OpenCV lists a cell's anchors together; the graph lists an anchor's cells together.
    expected = np.hstack(
        [
            x.reshape(2, -1, anchor_count, x.shape[-1]).swapaxes(1, 2).reshape(x.shape)
            for x in levels
        ]
    )
    centres = expected[..., :2] * [width, height]
    half_sizes = expected[..., 2:4] * [width / 2, height / 2]
    assert expected[0, :, 5:].std(axis=0).min() > 1e-3  # neither saturated nor constant
    assert np.abs(expected[0] - expected[1]).max() > 0.01  # the outputs depend on the image
    np.testing.assert_allclose(actual["scores"], expected[..., 5:].swapaxes(1, 2), atol=2e-3)
    np.testing.assert_allclose(
        actual["boxes"],
        np.dstack([centres - half_sizes, centres + half_sizes]),
        rtol=5e-3,
        atol=0.2,
    )
    return bundle


@pytest.mark.parametrize("name", CFGS)
def test_every_published_cfg_matches_opencv(name, tmp_path):
    cfg = get_shared_path(name).read_text()
    bundle = assert_matches_opencv(cfg, tmp_path, 96, 160)
    assert bundle.manifest.preprocessing.letterbox == ("\nletter_box=1" in cfg)
    nodes = onnx.load_from_string(bundle.graph("detector")).graph.node
    assert "BatchNormalization" not in {node.op_type for node in nodes}
    end_names = {name for ends in bundle.manifest.stage_ends.values() for name in ends}
    assert end_names | {tap.source for tap in bundle.manifest.taps} <= {
        node.output[0] for node in nodes
    }


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("channels=3", "channels=1"),
        ("activation=mish", "activation=swish"),
        ("activation=mish", "activation=relu"),
        ("activation=mish", "activation=tanh"),
        ("activation=mish", "groups=4\nactivation=mish"),
        ("size=2\nstride=2", "size=3\nstride=2"),
        ("num=2", "num=2\nscale_x_y=1.3"),
    ],
)
def test_options_match_opencv(old, new, tmp_path):
    assert_matches_opencv(SMALL_CFG.replace(old, new), tmp_path, 72, 104)


@pytest.mark.parametrize(
    ("name", "backbone"),
    [
        ("darknet/yolov3.cfg", (36, 61, 74)),
        ("darknet/yolov4.cfg", (54, 85, 104)),
        ("weights/yolov4-tiny.cfg", (23, 26)),
    ],
)
def test_backbone_ends_match_the_papers(name, backbone):
    assert find_stage_ends(read_network(get_shared_path(name)))["backbone"] == tuple(
        f"layer{i}" for i in backbone
    )
