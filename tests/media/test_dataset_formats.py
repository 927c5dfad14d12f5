"""One small dataset, in the layouts that labelling tools export."""

import json
from pathlib import Path

import pytest
from PIL import Image

from maskrt import MaskrtError
from maskrt.media.datasets.loader import is_mask_directory, read_annotations, read_document

LABELS = "cat", "dog"
BOX = 40, 40, 20, 20
YOLO_LINE = "0 0.25 0.5 0.1 0.2\r\n"
NAMES = "names: [dog, cat]\n"
VOC = """<annotation verified="yes">
\t<folder>photos</folder><filename>renamed.jpg</filename>
\t<size><width>200</width><height>100</height><depth>3</depth></size>
\t<object>
\t\t<name>dog</name><pose>Unspecified</pose><difficult>1</difficult>
\t\t<bndbox><xmin>40</xmin><ymin>40</ymin><xmax>60</xmax><ymax>60</ymax></bndbox>
\t\t<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>
\t</object>
</annotation>
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(files):
    """A value of None is a 200x100 image."""
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (200, 100)).save(name)
        else:
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def make_coco(file_name, *unlabelled_names):
    images = [{"id": 0, "file_name": file_name, "width": 200, "height": 100}]
    images += [
        {"id": name, "file_name": name, "width": None, "height": None} for name in unlabelled_names
    ]
    annotation = {"id": 0, "image_id": 0, "category_id": 0, "bbox": BOX, "segmentation": []}
    categories = [{"id": 0, "name": "dog"}]
    return json.dumps({"images": images, "categories": categories, "annotations": [annotation]})


def read_objects(images, annotations, split="train"):
    dataset = read_annotations(images, annotations, LABELS, split=split)
    dataset.check_images()
    return [
        (dataset.get_image_path(image).name, dataset.class_ids[a.category_id], a.bbox)
        for image in dataset.image_infos
        for a in dataset.annotations[image.id]
    ]


ROBOFLOW_YOLO = {
    "d/data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n" + NAMES,
    "d/README.roboflow.txt": "\nPets - v1",
    "d/train/images/a.jpg": None,
    "d/train/labels/a.txt": YOLO_LINE,
    "d/valid/images/b.jpg": None,
    "d/valid/labels/b.txt": YOLO_LINE,
}
SPLIT_DIRECTORIES = {"d/images/train/a.jpg": None, "d/labels/train/a.txt": YOLO_LINE}
LAYOUTS = {
    "Roboflow YOLO": ("d", "d/data.yaml", ROBOFLOW_YOLO),
    "Roboflow YOLO, by its root": ("d", "d", ROBOFLOW_YOLO),
    "data.yaml with another machine's path": (
        "d",
        "d/pets.yml",
        SPLIT_DIRECTORIES
        | {"d/pets.yml": "\ufeffpath: /content/x\r\ntrain: [images\\train]\r\ntest:\r\n" + NAMES},
    ),
    "data.yaml outside the dataset": (
        "d",
        "c/data.yaml",
        SPLIT_DIRECTORIES | {"c/data.yaml": "path: ../d\ntrain: images/train\n" + NAMES},
    ),
    "CVAT Ultralytics": (
        "d",
        "d/data.yaml",
        SPLIT_DIRECTORIES
        | {
            "d/data.yaml": "path: .\ntrain: train.txt\n" + NAMES,
            "d/train.txt": "data/images/train/a.jpg\r\n\r\n",
        },
    ),
    "CVAT YOLO 1.1": (
        "d",
        "d",
        {
            "d/obj.names": "dog\ncat",
            "d/train.txt": "data/obj_train_data/a.jpg",
            "d/obj_train_data/a.jpg": None,
            "d/obj_train_data/a.txt": YOLO_LINE,
        },
    ),
    "LabelImg VOC": ("d", "d", {"d/a.jpg": None, "d/a.xml": VOC, "d/unlabelled.jpg": None}),
    "VOC root": (
        "d/JPEGImages",
        "d",
        {"d/JPEGImages/a.jpg": None, "d/Annotations/a.xml": VOC, "d/ImageSets/Main/a.txt": "007"},
    ),
    "Label Studio COCO": (
        "d/images",
        "d/result.json",
        {
            "d/images/a.jpg": None,
            "d/images/b.jpg": None,
            "d/result.json": make_coco("..\\..\\media\\upload\\1\\a.jpg", "images/b.jpg"),
        },
    ),
    "COCO with another machine's path": (
        "d",
        "a.json",
        {"d/x/a.jpg": None, "a.json": "\ufeff" + make_coco("/data/upload/x/a.jpg")},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_objects(layout):
    images, annotations, files = LAYOUTS[layout]
    write_files(files)
    assert read_objects(images, annotations) == [("a.jpg", 1, BOX)]
    assert not is_mask_directory(Path(annotations))


def test_split_is_selected_by_name_or_by_directory():
    write_files(ROBOFLOW_YOLO)
    assert read_objects("d", "d/data.yaml", "val") == [("b.jpg", 1, BOX)]
    assert read_objects("d/train/images", "d/data.yaml", "val") == [("a.jpg", 1, BOX)]
    assert read_document(None, Path("d/data.yaml")).splits == {
        "train": ["train/images/a.jpg"],
        "val": ["valid/images/b.jpg"],
    }
    with pytest.raises(MaskrtError, match="no `test` images"):
        read_objects("d", "d/data.yaml", "test")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + VOC.replace("\n", "\r\n"),
        ('<?xml version="1.0" encoding="UTF-16"?>' + VOC).encode("utf-16"),
        VOC.replace(">40<", "> 40.00 <").replace(">dog<", ">\n dog\n<"),
        VOC.replace(">200<", ">0<").replace(">100<", ">0<"),
        VOC.replace("size>", "extent>"),
        VOC.replace("xmin>40</xmin", "xmin>60</xmin").replace("xmax>60", "xmax>40"),
    ],
    ids=["BOM", "UTF-16", "decimals", "zero size", "no size", "reversed corners"],
)
def test_voc_variants_give_the_same_objects(text):
    write_files({"a.jpg": None, "a.XML": text})
    assert read_objects(".", ".") == [("a.jpg", 1, BOX)]


def test_voc_keeps_other_elements_and_polygons():
    points = "<x1>40</x1><y1>40</y1><x2>60</x2><y2>40</y2><x3>60</x3><y3>60.5</y3>"
    attribute = "<attribute><name>rotation</name><value>0.0</value></attribute>"
    extras = f"<polygon>{points}</polygon><attributes>{attribute}</attributes><id>007</id><pose>"
    write_files({"a.jpg": None, "a.xml": VOC.replace("<pose>", extras)})
    content = json.loads(read_document(Path(), Path()).text)
    assert content["images"][0]["@verified"] == "yes" and content["images"][0]["folder"] == "photos"
    assert content["annotations"] == [
        {
            "id": 1,
            "image_id": 0,
            "category_id": 1,
            "bbox": list(BOX),
            "segmentation": [[40, 40, 60, 40, 60, 60.5]],
            "attributes": {"rotation": "0.0"},
            "voc_id": "007",
            "pose": "Unspecified",
            "difficult": 1,
            "part": {"name": "head", "bndbox": {"xmin": 1}},
        }
    ]


def test_yolo_keypoints_are_kept_in_pixels():
    line = "0 0.25 0.5 0.1 0.2 0.25 0.5 2 0 0 0"
    write_files({"a.jpg": None, "a.txt": line, "data.yaml": "kpt_shape: [2, 3]"})
    (annotation,) = json.loads(read_document(Path(), Path()).text)["annotations"]
    assert annotation["keypoints"] == [50, 50, 2, 0, 0, 0]


@pytest.mark.parametrize(
    ("annotations", "files", "message"),
    [
        (".", {"a.xml": VOC.replace(">40<", ">40,5<")}, r"a\.xml: .* bndbox/xmin.*'40,5'"),
        (".", {"a.xml": VOC.replace("<name>dog</name>", "")}, "has no <name>"),
        (".", {"a.xml": VOC, "b.jpg": None, "b.xml": ""}, r"b\.xml is not valid XML"),
        (".", {"a.xml": VOC.replace(">200<", ">400<")}, "resized"),
        (".", {"b.xml": VOC}, "needs a/b.xml"),
        ("a.xml", {"a.xml": VOC}, "pass their directory"),
        ("data.yaml", {"data.yaml": NAMES}, "have no images"),
        ("data.yaml", {"data.yaml": "train: {a: b}"}, "expected a path"),
        ("data.yaml", {"data.yaml": "train: ."}, "has a label file"),
        ("data.yaml", {"data.yaml": "train: t.txt", "t.txt": "a.jpg\nb.jpg"}, "line 2: b.jpg"),
        ("a.json", {"a.json": make_coco("train/a.jpg", "val/a.jpg")}, "both would be"),
        ("a.json", {"a.json": make_coco("a.jpg").replace("200", "0")}, "no width and height"),
    ],
)
def test_invalid_dataset_error_names_the_cause(annotations, files, message):
    write_files({"a.jpg": None} | files)
    with pytest.raises(MaskrtError, match=message):
        read_objects(".", annotations)


def test_voc_labels_are_evaluated(run_cli, red_box_bundle):
    image = Image.new("RGB", (200, 100))
    image.paste("red", (40, 40, 60, 60))
    image.save("a.png")
    write_files({"a.xml": VOC.replace(">dog<", ">wedge<")})
    run_cli("eval", "-m", red_box_bundle, "--images", ".", "--annotations", ".", "--json", "a.json")
    assert json.loads(Path("a.json").read_text())["box"]["ap50"] == pytest.approx(1)


@pytest.mark.parametrize("annotations", ["labels", "data.yaml"])
@pytest.mark.parametrize(
    ("image_name", "label_name"),
    [("IMG.JPG", "img.TXT"), ("cafe\u0301.jpg", "caf\u00e9.txt"), ("b.jpg", "b.jpg.txt")],
)
def test_label_files_match_variants_of_their_names(annotations, image_name, label_name):
    write_files({"images/a.jpg": None, f"images/{image_name}": None})
    write_files({"labels/a.txt": "", f"labels/{label_name}": YOLO_LINE})
    write_files({"data.yaml": f"train: images\n{NAMES}"})
    assert read_objects("images", annotations) == [(image_name, 1, BOX)]


def test_labels_are_found_through_links():
    write_files({"images/x/a.jpg": None, "images/y/b.jpg": None, "labels/x/a.txt": YOLO_LINE})
    write_files({"storage/b.txt": YOLO_LINE, "_darknet.labels": "dog\ncat\n"})
    for name, target in ("y", "../storage"), ("alias", "x"), ("x/cycle", ".."):
        Path("labels", name).symlink_to(target)
    assert read_objects("images", "labels") == [("a.jpg", 1, BOX), ("b.jpg", 1, BOX)]


def write_yolo_splits(config, *splits):
    for split in splits:
        write_files({f"images/{split}/{split}.jpg": None, f"labels/{split}/{split}.txt": YOLO_LINE})
    write_files({"data.yaml": config + NAMES})


def test_split_keys_have_other_spellings():
    write_yolo_splits("Train: images/a\nValidation: images/b\ntest: images/c\n", "a", "b")
    write_files({"images/c/.gitkeep": ""})
    document = read_document(None, Path())
    assert document.splits == {"train": ["images/a/a.jpg"], "val": ["images/b/b.jpg"]}
    assert document.yolo_settings == {}


def test_a_missing_split_is_not_replaced_by_another():
    write_yolo_splits("train: images/a\nval: images/typo\n", "a")
    for images in ".", "images":
        with pytest.raises(MaskrtError, match="has no `val` images"):
            read_objects(images, "data.yaml", "val")
    assert read_objects("images/a", "data.yaml", "val") == [("a.jpg", 1, BOX)]


def test_voc_image_sets_are_splits():
    for stem, split in ("a", "train"), ("b", "val"):
        write_files({f"JPEGImages/{stem}.jpg": None, f"Annotations/{stem}.xml": VOC})
        write_files({f"ImageSets/Main/{split}.txt": f"{stem}\r\n"})
    assert read_objects("JPEGImages", ".", "val") == [("b.jpg", 1, BOX)]
    assert read_objects("JPEGImages", "Annotations", "train") == [("a.jpg", 1, BOX)]
    splits = read_document(Path("JPEGImages"), Path()).splits
    assert splits == {"train": ["a.jpg"], "val": ["b.jpg"]}


@pytest.mark.parametrize(("suffix", "text"), [("txt", YOLO_LINE), ("xml", VOC)])
def test_eval_does_not_skip_an_unreadable_image(suffix, text, run_cli, red_box_bundle):
    write_files({"a.jpg": None, "b.jpg": "text", f"a.{suffix}": text, f"b.{suffix}": text})
    data = "--images", ".", "--annotations", "."
    assert "would change the metrics" in run_cli("eval", "-m", red_box_bundle, *data, status=1)
