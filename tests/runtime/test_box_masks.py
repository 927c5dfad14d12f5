import numpy as np
import pytest
from PIL import Image, ImageDraw

import maskrt
from maskrt import MaskrtError
from maskrt.export.importers.darknet import import_darknet
from maskrt.export.presets.pretrained_heads import attach_pretrained_head
from maskrt.runtime.model import Model
from maskrt.runtime.settings import Settings
from support.darknet import SMALL_CFG, write_darknet
from support.engines import assert_builds_in_every_precision


def make_wedge(size, box):
    """An untextured triangle that every flip changes."""
    mask = Image.new("1", size[::-1])
    left, top, right, bottom = box
    ImageDraw.Draw(mask).polygon([left, top, right - 1, bottom - 1, left, bottom - 1], 1)
    mask = np.array(mask)
    return np.where(mask[..., None], np.uint8([220, 180, 60]), np.uint8([30, 60, 90])), mask


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.parametrize(
    ("size", "box"),
    [
        ((90, 120), (30, 10, 90, 70)),
        ((90, 120), (0, 0, 60, 90)),
        ((90, 120), (0, 30, 120, 90)),
        ((90, 120), (0, 0, 120, 60)),
        ((90, 120), (0, 0, 60, 60)),
        ((90, 120), (60, 30, 120, 90)),
        ((2000, 3000), (2500, 90, 2560, 140)),
        ((2000, 3000), (200, 300, 2800, 1800)),
    ],
)
def test_masks_follow_the_shape_at_any_scale(size, box):
    image, mask = make_wedge(size, box)
    assert compute_iou(maskrt.masks_for(image, [box]).dense()[0], mask) > 0.85


def test_an_object_truncated_by_the_image_edges_is_segmented():
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:90, :120]
    for _ in range(60):
        point = rng.uniform([30, 20], [90, 70])
        angle = rng.uniform(0, 2 * np.pi)
        mask = (x - point[0]) * np.cos(angle) + (y - point[1]) * np.sin(angle) > 0
        colours = rng.permutation(rng.integers([[0], [160]], [[96], [256]], (2, 3), np.uint8))
        box = maskrt.Masks.from_dense(mask[None]).boxes()
        actual = maskrt.masks_for(np.where(mask[..., None], *colours), box).dense()[0]
        assert compute_iou(actual, mask) > 0.85, (point, angle)


def test_batched_boxes_match_single_boxes():
    image, _ = make_wedge((90, 120), (30, 10, 90, 70))
    boxes = np.random.default_rng(0).uniform([-9, -9, 60, 50], [50, 40, 130, 99], (40, 4))
    batched = maskrt.masks_for(image, boxes).dense()
    for row in (0, 31, 32, 39):
        assert compute_iou(batched[row], maskrt.masks_for(image, boxes[[row]]).dense()[0]) > 0.99
    assert maskrt.masks_for(image, []).dense().shape == (0, 90, 120)


@pytest.mark.slow
def test_the_large_head_follows_the_shape_whatever_else_is_in_its_batch():
    image, mask = make_wedge((90, 120), (30, 10, 90, 70))
    boxes = [[5, 5, 40, 80], [30, 10, 90, 70]]
    batched = maskrt.masks_for(image, boxes, head="portable-large").dense()[1]
    single = maskrt.masks_for(image, boxes[1:], head="portable-large").dense()[0]
    assert compute_iou(single, mask) > 0.9 and compute_iou(single, batched) > 0.99
    with pytest.raises(MaskrtError, match="one of portable, portable-large, got 'mdnn'"):
        maskrt.masks_for(image, boxes, head="mdnn")


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[0.1, 0.1, 0.5, 0.5]], "in pixels"),
        ([[5, 5, 9, 9], [50, 50, 20, 20]], "box 1, "),
        ([[500, 5, 600, 9]], "covers nothing"),
        ([[5, 5, np.nan, 9]], "box 0"),
        ([5, 5, 9, 9], r"\(N, 4\)"),
        ("box", r"\(N, 4\)"),
    ],
)
def test_invalid_boxes_are_rejected_with_the_cause(boxes, message):
    with pytest.raises(MaskrtError, match=message):
        maskrt.masks_for(np.zeros((90, 120, 3), np.uint8), boxes)


@pytest.mark.parametrize("net", ["channels=3", "channels=1\nletter_box=1"])
def test_the_portable_head_attaches_to_any_detector(net, tmp_path):
    # Wide, so that an engine's size follows its weights and not its kernels.
    wide_cfg = SMALL_CFG.replace("filters=16", "filters=256").replace("filters=32", "filters=256")
    files = write_darknet(tmp_path, wide_cfg.replace("channels=3", net))
    bundle = attach_pretrained_head(import_darknet(**files, size=(128, 128)))
    pipeline = Model(bundle, "cpu").pipeline
    boxes = np.array([[30, 10, 90, 70], [5, 20, 50, 90]])
    for box in boxes:
        image, mask = make_wedge((96, 128), box)
        assert (
            compute_iou(pipeline.segment_boxes(image, box[None], np.zeros(1)).dense()[0], mask)
            > 0.85
        )
    if "letter_box" in net:
        assert_builds_in_every_precision(bundle)


def test_masks_do_not_depend_on_head_rows(tmp_path, monkeypatch):
    bundle = attach_pretrained_head(import_darknet(**write_darknet(tmp_path), size=(128, 128)))
    model = Model(bundle, "cpu", Settings(conf=0, max_instances=20, batch_size=2))
    images = [make_wedge((96, 128), box)[0] for box in ((30, 10, 90, 70), (5, 20, 50, 90))]
    reference = model(images)
    monkeypatch.setattr(model.backend, "head_rows", 7)
    for actual, expected in zip(model(images), reference, strict=True):
        assert (
            len(actual) == 20 and compute_iou(actual.masks.dense(), expected.masks.dense()) > 0.999
        )
