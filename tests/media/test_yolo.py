import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from maskrt import MaskrtError
from maskrt.media.datasets.coco import encode_annotation_rle, import_mask_tools
from maskrt.media.datasets.loader import read_annotations
from maskrt.media.datasets.yolo import contains_yolo_labels

LABELS = "cat", "dog"
CLEAN = "1 0.25 0.5 0.1 0.2\n0 0.1 0.1 0.5 0.1 0.5 0.9 0.1 0.9\n"


def read_label_text(directory, text):
    (directory / "images/sub").mkdir(parents=True, exist_ok=True)
    (directory / "labels/sub").mkdir(parents=True, exist_ok=True)
    for name in ("sub/a.b.png", "unlabelled.png"):
        Image.new("RGB", (200, 100)).save(directory / "images" / name)
    (directory / "labels/sub/a.b.txt").write_bytes(
        text if isinstance(text, bytes) else text.encode()
    )
    dataset = read_annotations(directory / "images", directory / "labels", LABELS)
    return dataset, [
        (
            dataset.class_ids[a.category_id],
            np.round(a.bbox, 6).tolist(),
            encode_annotation_rle(a, image_info),
        )
        for image_info in dataset.image_infos
        for a in dataset.annotations[image_info.id]
    ]


def test_boxes_and_polygons_are_converted_to_pixels(tmp_path):
    dataset, (box, polygon) = read_label_text(tmp_path, CLEAN)
    assert box == (1, [40, 40, 20, 20], None) and polygon[:2] == (0, [20, 10, 80, 80])
    assert import_mask_tools().area(polygon[2]) == 80 * 80
    assert (
        len(dataset.image_infos) == 2
        and dataset.has_masks
        and contains_yolo_labels(tmp_path / "labels")
    )
    assert not read_label_text(tmp_path, CLEAN[:19])[0].has_masks
    (tmp_path / "images/README.txt").write_text("Photos of pets")
    assert not contains_yolo_labels(tmp_path / "images")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(" ", "\t").strip(),
        "\n# checked\n" + CLEAN.replace(" ", "  ").replace("\n", " \n\n"),
        CLEAN.replace("\n", " 0.87\n"),  # with scores
        CLEAN.replace("1 0.25", "1.000000e+00 2.5e-1"),
    ],
)
def test_formatting_variants_give_the_same_annotations(text, tmp_path):
    assert read_label_text(tmp_path, text)[1] == read_label_text(tmp_path, CLEAN)[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 50 50 20 20", "line 1: expected normalized coordinates"),
        ("\n2 .5 .5 .1 .1", "line 2: the class is 2"),
        ("1 0,5 0,5 0,1 0,1", "for decimals"),
        ("1 .5 .5 nan .1", "normalized coordinates"),
        ("1 .5 .5", "centre and size"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_line_error_names_the_cause(text, message, tmp_path):
    with pytest.raises(MaskrtError, match=message):
        read_label_text(tmp_path, text)


def test_a_classes_file_sets_the_order(tmp_path):
    read_label_text(tmp_path, CLEAN)
    (tmp_path / "labels/classes.txt").write_text("Dog\ncat\n")
    assert [annotation[0] for annotation in read_label_text(tmp_path, CLEAN)[1]] == [0, 1]


def read_class_ids(root, label_directory, files):
    for name, text in (files | {f"{label_directory}/a.txt": CLEAN}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
    Image.new("RGB", (200, 100)).save(root / "a.png")
    dataset = read_annotations(root, root / label_directory, (*LABELS, "no", "007"))
    return [dataset.class_ids[annotation.category_id] for annotation in dataset.annotations[0]]


@pytest.mark.parametrize(
    ("label_directory", "files", "expected"),
    [
        ("labels/val", {"data.yaml": "nc: 2\nnames: ['dog', 'cat']"}, [0, 1]),
        ("valid/labels", {"data.yaml": "names:\n  1: cat\n  0: dog\n  7: unused"}, [0, 1]),
        ("labels", {"pets.yml": "\ufeffnames:\r\n- no\r\n- 007", "ci.yml": "{{"}, [3, 2]),
        ("obj_train_data", {"obj.names": "dog\r\ncat\r\n", "coco.names": "person"}, [0, 1]),
        ("labels", {"classes.txt": "dog\ncat", "data.yaml": "names: [dog, cat]"}, [0, 1]),
        ("labels", {"labels/classes.txt": "dog\ncat", "data.yaml": "names: [a, b]"}, [0, 1]),
        ("other_dataset/labels", {"data.yaml": "names: [dog, cat]"}, [1, 0]),
    ],
)
def test_class_names_are_read_from_the_dataset(label_directory, files, expected, tmp_path):
    assert read_class_ids(tmp_path, label_directory, files) == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data.yaml": "names: [helmet, vest]"}, "no label for 'helmet', 'vest'"),
        ({"data.yaml": "names: [dog]"}, "line 1: the class is 1"),
        ({"data.yaml": "names: [dog, cat"}, "data.yaml is not a valid"),
        ({"obj.names": "\n"}, "obj.names is empty"),
        ({"data.yaml": "names: dog"}, "data.yaml is not a valid"),
        ({"data.yaml": "names: [dog, cat]", "obj.names": "cat\ndog"}, "different class names"),
        ({"data.yaml": "kpt_shape: [17, 3]"}, "line 2: expected 55 values"),
    ],
)
def test_invalid_dataset_config_is_rejected(files, message, tmp_path):
    with pytest.raises(MaskrtError, match=message):
        read_class_ids(tmp_path, "labels", files)


def build_pose_line(*third_values):
    points = ".22 .45", ".28 .55", ".28 .45", ".22 .55"
    pairs = zip(points, third_values, strict=True)
    return "1 0.25 0.5 0.1 0.2 " + " ".join(f"{point} {value}" for point, value in pairs)


@pytest.mark.parametrize(
    "line",
    [build_pose_line(2, 1, 0, 2), build_pose_line(1, 1, 0, 1), build_pose_line(*"2222") + " .9"],
)
def test_pose_line_with_visibility_flags_gives_its_box(line, tmp_path):
    assert read_label_text(tmp_path, line)[1] == [(1, [40, 40, 20, 20], None)]


@pytest.mark.parametrize(
    ("line", "shape"),
    [(build_pose_line(*[""] * 4), "[4, 2]"), (build_pose_line(0.9, 0.8, 0.3, 0.7), "[4, 3]")],
)
def test_pose_line_without_visibility_flags_needs_its_keypoint_shape(line, shape, tmp_path):
    with pytest.raises(MaskrtError, match=re.escape(f"kpt_shape: {shape}")):
        read_label_text(tmp_path, line)
    (tmp_path / "data.yaml").write_text(f"kpt_shape: {shape}")
    assert read_label_text(tmp_path, line)[1] == [(1, [40, 40, 20, 20], None)]


@pytest.mark.parametrize("vertex_count", [3, 4, 5, 8, 24])
@pytest.mark.parametrize("radius", [0.1, 0.3, 0.7])
def test_simple_polygon_is_not_read_as_a_pose(vertex_count, radius, tmp_path):
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False) + 0.3
    points = (0.5 + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)).clip(0, 1)
    assert read_label_text(tmp_path, "0 " + " ".join(map(str, points.ravel())))[0].has_masks


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tiff", ".webp"])
def test_coordinates_are_normalized_to_the_upright_image(suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (200, 100)).save(tmp_path / f"a{suffix}", exif=exif)
    (tmp_path / "a.txt").write_text("0 .5 .5 1 1")
    dataset = read_annotations(tmp_path, tmp_path, LABELS)
    assert dataset.annotations[0][0].bbox == (0, 0, 100, 200)
    assert dataset.read(dataset.image_infos[0]).shape == (200, 100, 3)


@given(st.text("01 .\n-e#9", max_size=40))
def test_arbitrary_text_is_parsed_or_rejected(tmp_path, text):
    try:
        annotations = read_label_text(tmp_path, "0 .5 .5 .1 .1\n" + text)[1]
    except MaskrtError as error:
        assert "a.b.txt, line" in str(error)
    else:
        assert all(class_id < 2 and np.isfinite(box).all() for class_id, box, _ in annotations)
