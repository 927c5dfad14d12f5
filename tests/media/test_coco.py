import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from maskrt import MaskrtError
from maskrt.media.datasets.coco import (
    Category,
    encode_annotation_rle,
    match_categories,
    read_dataset,
)
from support.discs import save_annotations, write_dataset
from support.shared import get_shared_path

LABELS = ["disc", "wedge"]


def test_darknet_names_match_coco_category_ids():
    labels = get_shared_path("weights/coco.names").read_text().splitlines()
    dataset = read_dataset(
        get_shared_path("data/coco/train"), get_shared_path("data/coco/train.json"), labels
    )
    assert [dataset.class_ids[key] for key in sorted(dataset.class_ids)] == list(range(80))
    assert labels[dataset.class_ids[72]] == "tvmonitor"


def test_names_are_matched_or_mapped_and_never_guessed():
    categories = [
        Category(1, "Traffic_Light"),
        Category(2, "auto"),
        Category(3, "sky"),
        Category(0, "unused"),
    ]

    def match_labels(mapping, labels=("car", "traffic light")):
        return match_categories(categories, {1, 2, 3}, labels, mapping)

    assert match_labels({"auto": "car", "sky": ""}) == {1: 1, 2: 0}
    for mapping, message in (
        ({}, "no label for 'auto', 'sky'"),
        ({"auto": "bus"}, "'bus'"),
        ({"van": "car"}, "'van'"),
    ):
        with pytest.raises(MaskrtError, match=message):
            match_labels(mapping)
    with pytest.raises(MaskrtError, match=r"matches classes \[0, 1\]"):
        match_labels({"auto": "car"}, ["car", "car"])


def test_a_file_saved_by_other_tools_reads_the_same(tmp_path):
    content = write_dataset(tmp_path, 2)
    clean = read_dataset(tmp_path, tmp_path / "set.json", LABELS)
    content["images"][0] |= {"width": 120.0, "height": "90", "file_name": ".\\0.png"}
    text = json.dumps(content, indent=1).replace("\n", "\r\n")
    (tmp_path / "set.json").write_bytes(text.encode("utf-8-sig"))
    other = read_dataset(tmp_path, tmp_path / "set.json", LABELS)
    np.testing.assert_array_equal(
        other.read(other.image_infos[0]), clean.read(clean.image_infos[0])
    )
    assert (
        len(
            {
                str(encode_annotation_rle(d.annotations[0][0], d.image_infos[0]))
                for d in (clean, other)
            }
        )
        == 1
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_polygons_and_both_kinds_of_rle_give_pycocotools_mask(tmp_path):
    content = write_dataset(tmp_path, 2)
    expected = coco_mask.merge(
        coco_mask.frPyObjects(content["annotations"][0]["segmentation"], 90, 120)
    )
    changes = np.flatnonzero(np.diff(coco_mask.decode(expected).ravel("F"), prepend=0, append=2))
    for index, counts in (
        (1, expected["counts"].decode()),
        (2, np.diff(changes, prepend=0).tolist()),
    ):
        content["annotations"][index]["segmentation"] = {"size": [90, 120], "counts": counts}
    dataset = read_dataset(tmp_path, save_annotations(tmp_path, content), LABELS)
    for annotation in (*dataset.annotations[0], dataset.annotations[1][0]):
        np.testing.assert_array_equal(
            coco_mask.decode(encode_annotation_rle(annotation, dataset.image_infos[0])),
            coco_mask.decode(expected),
        )


SQUARE = [[10, 10], [40, 10], [40, 30], [10, 30]]


def read_with_segmentation(directory, segmentation):
    content = write_dataset(directory, 1)
    for annotation in content["annotations"]:
        annotation["segmentation"] = segmentation
    return read_dataset(directory, save_annotations(directory, content), LABELS)


@pytest.mark.parametrize(
    "segmentation",
    [np.ravel(SQUARE).tolist(), SQUARE, [SQUARE], [[1, 2], np.ravel(SQUARE).tolist()]],
    ids=["flat list", "pairs", "nested pairs", "with a degenerate part"],
)
def test_polygon_layouts_give_the_same_mask(segmentation, tmp_path):
    dataset = read_with_segmentation(tmp_path, segmentation)
    dataset.check_masks()
    (expected,) = coco_mask.frPyObjects([np.ravel(SQUARE).tolist()], 90, 120)
    assert encode_annotation_rle(dataset.annotations[0][0], dataset.image_infos[0]) == expected


@pytest.mark.parametrize(
    "segmentation",
    [
        [[10, 10, 40, 10, 40, 30, 10]],
        [[10, 10, 30, 20]],
        [[0.1, 0.1, 0.4, 0.1, 0.4, 0.3]],
        [[{"x": 10, "y": 10}]],
        "10 10 40 10 40 30",
        {"size": [9, 12], "counts": [8, 100]},
    ],
    ids=["odd length", "a box", "normalized", "objects", "text", "RLE of another size"],
)
def test_dataset_without_a_valid_segmentation_is_rejected(segmentation, tmp_path):
    with pytest.raises(MaskrtError, match="every segmentation"):
        read_with_segmentation(tmp_path, segmentation).check_masks()


@pytest.mark.parametrize("segmentation", [None, [], [[]]], ids=str)
def test_dataset_of_boxes_passes_the_mask_check(segmentation, tmp_path):
    dataset = read_with_segmentation(tmp_path, segmentation)
    dataset.check_masks()
    assert not dataset.has_masks


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content.pop("categories"), "not a COCO instances file.*categories"),
        (lambda content: content["images"][0].update(id=1), "image id twice"),
        (lambda content: content["annotations"][0].update(category_id=5), "category id 5"),
        (
            lambda content: content["images"][0].update(file_name="x.png"),
            "1 of the 2 images.*x.png",
        ),
        (lambda content: content["images"][0].update(width=90, height=120), "EXIF"),
    ],
)
def test_invalid_file_error_names_the_cause(corrupt, message, tmp_path):
    content = write_dataset(tmp_path, 2)
    corrupt(content)
    with pytest.raises(MaskrtError, match=message):
        dataset = read_dataset(tmp_path, save_annotations(tmp_path, content), LABELS)
        dataset.read(dataset.image_infos[0])
