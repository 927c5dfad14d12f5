"""`maskrt label`, checked through independent readers of its output."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import maskrt
from maskrt.export.presets import box_masker
from maskrt.export.presets.head_paths import PORTABLE_HEADS
from maskrt.jobs.labelling import labellers
from maskrt.jobs.labelling.training_set import detect_boxes, label_training_set
from maskrt.kernels.shapes import paste_masks
from maskrt.media.datasets.loader import read_annotations, read_document
from maskrt.runtime.box_masks import ScoredMasks
from maskrt.runtime.bundle import Bundle
from support.discs import save_annotations, write_dataset
from support.networks import make_red_box_image
from support.shared import get_shared_path

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from pycocotools


class FakeLabeller:
    """Fills each box, with a predicted IoU of its width over 100."""

    name = fingerprint = "fake"
    batch_size = worker_count = 1

    def __init__(self):
        self.prompts = []
        self.interrupt_after = None
        self.shape_value = 1

    def __call__(self, batch):
        if len(self.prompts) == self.interrupt_after:
            raise KeyboardInterrupt
        self.prompts += batch
        return [
            ScoredMasks(
                paste_masks(np.full((len(boxes), 2, 2), self.shape_value), boxes, image.shape[:2]),
                (boxes[:, 2] - boxes[:, 0]) / 100,
            )
            for image, boxes, _ in batch
        ]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("MASKRT_CACHE", str(tmp_path / ".cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def labeller(monkeypatch):
    fake = FakeLabeller()
    monkeypatch.setattr(labellers, "PortableLabeller", lambda *_: fake)
    return fake


@pytest.fixture
def true_masks():
    return {}


@pytest.fixture
def content(true_masks):
    """Three images in `images`, with boxes only."""
    Path("images").mkdir()
    content = write_dataset(Path("images"), 3)
    for annotation in content["annotations"]:
        true_masks[annotation["id"]] = rasterize(annotation.pop("segmentation"))
    return content


@pytest.fixture
def run_label(run_cli, content):
    def invoke_label(output="out.json", *options, status=0):
        data = "--images", "images", "--annotations", save_annotations(Path(), content)
        return run_cli("label", *data, "-o", output, *options, status=status)

    return invoke_label


def rasterize(polygons):
    return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(polygons, 90, 120)))


def compute_iou(first, second):
    return np.logical_and(first, second).sum() / np.logical_or(first, second).sum()


def read_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def read_yolo_masks(path):
    rows = [np.array(line.split(), float) for line in Path(path).read_text().splitlines()]
    polygons = [(row[1:].reshape(-1, 2) * (120, 90)).ravel().tolist() for row in rows]
    return [int(row[0]) for row in rows], [rasterize([polygon]) for polygon in polygons]


def snapshot_files(directory="."):
    paths = (path for path in Path(directory).rglob("*") if ".cache" not in path.parts)
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.mark.parametrize("mask_format", ["polygon", "rle"])
def test_portable_head_finds_the_true_masks(mask_format, run_label, true_masks):
    assert "6 got a model-labelled mask" in run_label("out.json", "--mask-format", mask_format)
    coco = COCO("out.json")
    assert list(coco.anns) == list(true_masks)
    for key, annotation in coco.anns.items():
        mask = coco.annToMask(annotation)
        assert compute_iou(mask, true_masks[key]) > 0.8
        assert annotation["area"] == pytest.approx(int(mask.sum()), rel=0.01)
        assert annotation["model_labelled"] is True and 0.6 < annotation["predicted_iou"] <= 1
        assert isinstance(annotation["segmentation"], dict) == (mask_format == "rle")
    assert Image.open("out.least-certain.jpg").size == (6 * 240, 272)


@pytest.mark.parametrize("head", PORTABLE_HEADS)
def test_head_gets_each_class_and_windows_of_its_size(head, run_label, content, monkeypatch):
    content["categories"] = [{"id": 7, "name": "Sports_Ball"}, {"id": 3, "name": "wedge"}]
    calls = []

    class RecordingEngine(box_masker.CpuEngine):
        def __call__(self, arrays):
            calls.append(arrays)
            return super().__call__(arrays)

    mapped_labels = []
    map_embedding = box_masker.map_class_embedding
    monkeypatch.setattr(box_masker, "CpuEngine", RecordingEngine)
    monkeypatch.setattr(
        box_masker,
        "map_class_embedding",
        lambda graph, labels: mapped_labels.extend(labels) or map_embedding(graph, labels),
    )
    run_label("out.json", "--head", head, "--threads", 1)
    names = {category["id"]: category["name"] for category in content["categories"]}
    assert [mapped_labels[index] for call in calls for index in call["kept_classes"][:, 0]] == [
        names[annotation["category_id"]] for annotation in content["annotations"]
    ]
    assert calls[0]["image"].shape[-1] == 144


def test_default_path_needs_no_extra(content):
    save_annotations(Path(), content)
    program = (
        "import sys; sys.modules.update(torch=None, faster_coco_eval=None, pycocotools=None); "
        "from maskrt.cli import main; main()"
    )
    arguments = "label --images images --annotations set.json -o out".split()
    source_directory = str(Path(maskrt.__file__).parents[1])
    program = f"import sys; sys.path.insert(0, {source_directory!r}); {program}"
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
    assert len(read_yolo_masks("out/labels/0.txt")[0]) == 2


def test_predicted_iou_correlates_with_the_true_iou(run_cli):
    content = read_json(get_shared_path("data/coco/val.json"))
    content["images"] = content["images"][:14]
    image_ids = {image["id"] for image in content["images"]}
    content["annotations"] = [a for a in content["annotations"] if a["image_id"] in image_ids]
    data = "--images", get_shared_path("data/coco/val"), "--annotations", "set.json"
    expected = COCO(save_annotations(Path(), content))
    run_cli("label", *data, "--replace-masks", "-o", "out.json")
    actual = COCO("out.json")
    predicted_ious, true_ious = np.transpose(
        [
            (
                a["predicted_iou"],
                compute_iou(*(c.annToMask(c.anns[key]) for c in (actual, expected))),
            )
            for key, a in actual.anns.items()
            if not a["iscrowd"]
        ]
    )
    assert np.corrcoef(predicted_ious, true_ious)[0, 1] > 0.5
    assert abs(predicted_ious.mean() - true_ious.mean()) < 0.08


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=5),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(st.text(max_size=3), values),
    max_leaves=3,
)


@settings(max_examples=15)
@given(
    extra=JSON_VALUES,
    key=st.sampled_from(["attributes", "ignore", "名前"]),
    boxes=st.lists(st.lists(st.floats(-200, 200), min_size=4, max_size=4), min_size=5, max_size=5),
    order=st.permutations(range(6)),
)
def test_every_record_and_key_is_kept(labeller, run_label, content, extra, key, boxes, order):
    annotations = sorted(content["annotations"], key=lambda annotation: annotation["id"])
    for annotation, box in zip(annotations[1:], boxes, strict=True):
        annotation["bbox"] = box
    content["annotations"] = [annotations[index] for index in order]
    for record in (content, content["images"][0], content["categories"][0], annotations[0]):
        record[key] = extra
    run_label("out.json", "--overwrite")
    output = read_json("out.json")
    for original, labelled in zip(content["annotations"], output["annotations"], strict=True):
        assert labelled == labelled | original
    assert output == output | content | {"annotations": output["annotations"]}
    coco = COCO("out.json")
    assert all(coco.annToMask(a).sum() == a["area"] for a in coco.anns.values())


def test_special_annotations_are_kept_and_counted(labeller, run_label, content):
    triangle = [[10, 10, 40, 10, 40, 30]]
    rle = {"size": [90, 120], "counts": [100, 5, 10695]}
    cases = [
        ({"segmentation": triangle}, 300, None),
        ({"segmentation": rle, "iscrowd": 1}, 5, None),
        ({"segmentation": [[10, 10, 40, 10, 40, 30, 10, 30]]}, 600, None),
        ({"segmentation": [], "iscrowd": 1}, 600, "box"),
        ({"segmentation": [[]]}, 600, "fake"),
        ({"segmentation": [[10, 10, 30, 20]]}, 600, "fake"),
        ({"bbox": [110, 80, 50, 50]}, 100, "fake"),
        ({"bbox": [40, 30, -30, -20]}, 600, "fake"),
        ({"bbox": [0, 20, 60, 10], "attributes": {"rotation": 90.0}}, 550, "fake"),
        ({"bbox": [10, 10, 0, 20]}, 0, "box"),
        ({"bbox": [500, 10, 30, 20]}, 0, "box"),
    ]
    base = {"image_id": 1, "category_id": 7, "bbox": [10, 10, 30, 20]}
    content["annotations"] = [base | fields for fields, _, _ in cases] + [base | {"bbox": []}]
    content["annotations"][3]["id"] = 5
    summary = run_label()
    for line in "5 got a model", "2 kept an", "1 kept an", "2 got an empty", "1 got no mask":
        assert line in summary
    coco = COCO("out.json")
    *annotations, without_box = coco.anns.values()
    assert "segmentation" not in without_box and annotations[3]["id"] == 5
    for annotation, (fields, area, source) in zip(annotations, cases, strict=True):
        assert coco.annToMask(annotation).sum() == area and annotation.get("mask_source") == source
        assert ("model_labelled" in annotation) == (source == "fake")
        assert source or annotation["segmentation"] == fields["segmentation"]
    assert annotations[5]["malformed_segmentation"] == [[10, 10, 30, 20]]

    assert "7 got a model" in run_label("replaced.json", "--replace-masks")
    assert "2 are only in" in run_label("yolo")
    assert len(read_yolo_masks("yolo/labels/1.txt")[0]) == 9
    assert Path("yolo/labels/0.txt").read_text() == ""


def test_box_is_filled_where_the_model_finds_nothing(labeller, run_label):
    labeller.shape_value = -1
    assert "6 got the filled box" in run_label()
    for annotation in read_json("out.json")["annotations"]:
        assert annotation["predicted_iou"] == 0 and annotation["area"] > 800


def test_yolo_output_has_the_same_masks(run_label, content):
    ring = np.zeros((90, 120), np.uint8, order="F")
    ring[10:40, 10:40] = ring[60:80, 70:100] = 1
    ring[20:30, 20:30] = 0
    counts = coco_mask.encode(ring)["counts"].decode()
    content["annotations"][0]["segmentation"] = {"size": [90, 120], "counts": counts}
    content["annotations"][1]["segmentation"] = [[5, 5, 30, 5, 30, 30], [60, 50, 90, 50, 90, 80]]
    content["categories"].reverse()
    run_label("out.json")
    run_label("yolo")
    coco = COCO("out.json")
    assert yaml.safe_load(Path("yolo/data.yaml").read_text())["names"] == {0: "Wedge", 1: "disc"}
    for image_id, annotations in coco.imgToAnns.items():
        class_ids, masks = read_yolo_masks(f"yolo/labels/{image_id}.txt")
        assert class_ids == [{3: 0, 7: 1}[a["category_id"]] for a in annotations]
        for mask, annotation in zip(masks, annotations, strict=True):
            assert compute_iou(mask, coco.annToMask(annotation)) > 0.97
    assert read_json("yolo/annotations.json")["annotations"] == list(coco.anns.values())
    assert read_annotations("yolo", "yolo/data.yaml", ["disc", "wedge"]).has_masks


@pytest.mark.filterwarnings("ignore")
def test_supervision_reads_both_outputs(run_label, true_masks):
    supervision = pytest.importorskip("supervision")
    run_label("out.json")
    run_label("yolo")
    for dataset in (
        supervision.DetectionDataset.from_coco("images", "out.json"),
        supervision.DetectionDataset.from_yolo("yolo/images", "yolo/labels", "yolo/data.yaml"),
    ):
        masks = np.concatenate([dataset.annotations[p].mask for p in sorted(dataset.image_paths)])
        assert len(masks) == 6 and min(map(compute_iou, masks, true_masks.values())) > 0.75


@pytest.mark.parametrize(
    ("train", "val", "expected_entries"),
    [
        ("train/images", "valid/images", ["train/images", "valid/images"]),
        ("images/train", "images/val", ["images/train", "images/val"]),
        ("images", "images", ["train.txt", "val.txt"]),
    ],
)
def test_splits_class_ids_and_settings_are_kept(train, val, expected_entries, labeller, run_cli):
    for split, name in ("train", f"{train}/a"), ("val", f"{val}/b"):
        for path in Path(f"in/{name}.png"), Path(f"in/{name}.txt".replace("images", "labels")):
            path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (120, 90)).save(f"in/{name}.png")
        path.write_text("3 .5 .5 .5 .4 .9\n")
        Path(f"in/{split}.txt").write_text(f"./{name}.png")
    config = "train: train.txt\nval: val.txt\nnames: {0: 'no', 3: 'a: b'}\nroboflow: {version: 2}"
    Path("in/data.yaml").write_text(config)
    run_cli("label", "--annotations", "in/data.yaml", "-o", "out")
    assert yaml.safe_load(Path("out/data.yaml").read_text()) == {
        **dict(zip(["train", "val"], expected_entries, strict=True)),
        "nc": 4,
        "names": {0: "no", 1: "1", 2: "2", 3: "a: b"},
        "roboflow": {"version": 2},
    }
    dataset = read_annotations("out", "out/data.yaml", ["a: b"], split="val")
    assert [image.file_name[-5:] for image in dataset.image_infos] == ["b.png"]
    assert dataset.annotations[0][0].bbox == pytest.approx((30, 27, 60, 36), abs=0.01)
    assert read_json("out/annotations.json")["annotations"][0]["score"] == 0.9


def read_splits(directory):
    splits = read_document(None, Path(directory)).splits
    return {split: {Path(name).name for name in names} for split, names in splits.items()}


def test_missing_val_split_is_held_out_of_train(labeller, run_label, content):
    assert "1 of its 3 `train` images are held out" in run_label("few")
    assert "held out" in Path("few/data.yaml").read_text()
    assert sorted(map(len, read_splits("few").values())) == [1, 2]
    for index in range(3, 100):
        Image.new("RGB", (1, 1)).save(f"images/{index}.png")
        content["images"].append(
            {"id": index, "file_name": f"{index}.png", "width": 1, "height": 1}
        )
    run_label("all")
    train, val = read_splits("all").values()
    assert len(train | val) == 100 and not train & val and 5 <= len(val) <= 15
    del content["images"][60:]
    run_label("fewer")
    fewer = read_splits("fewer")
    assert fewer["train"] < train and fewer["val"] < val


@pytest.mark.parametrize(("split", "missing_split"), [("train", "val"), ("val", "train")])
def test_split_that_cannot_be_filled_is_null(split, missing_split, labeller, run_label, content):
    del content["images"][1:], content["annotations"][2:]
    Path("images", split).mkdir()
    Path("images/0.png").rename(f"images/{split}/0.png")
    content["images"][0]["file_name"] = f"{split}/0.png"
    run_label("out")
    assert yaml.safe_load(Path("out/data.yaml").read_text())[missing_split] is None
    assert read_splits("out") == {split: {"0.png"}}


def test_split_directories_become_splits(labeller, run_label, content):
    for image, split in zip(content["images"], ("train2017", "train2017", "Valid"), strict=True):
        name = f"{split}/{image['file_name']}"
        Path("images", split).mkdir(exist_ok=True)
        Path("images", image["file_name"]).rename(Path("images", name))
        image["file_name"] = name
    run_label("out")
    config = yaml.safe_load(Path("out/data.yaml").read_text())
    assert (config["train"], config["val"]) == ("images/train2017", "images/Valid")


@pytest.mark.parametrize("output", ["out.json", "out"])
def test_interrupted_run_resumes(output, labeller, run_label):
    labeller.interrupt_after = 2
    run_label(output, status=1)
    assert not Path(output).exists()
    labeller.interrupt_after = None
    assert "(2 cached)" in run_label(output) and len(labeller.prompts) == 3
    files = snapshot_files()
    next(Path(".cache/labels").glob("*/*")).write_bytes(b"damaged")
    assert "(2 cached)" in run_label(output) and snapshot_files() == files
    Image.new("RGB", (120, 90)).save("images/0.png")
    assert "(2 cached)" in run_label(output, "--overwrite") and len(labeller.prompts) == 5


@pytest.mark.parametrize(
    ("output", "edited_path"),
    [("out.json", "out.json"), ("out", "out/labels/1.txt"), ("out", "out/images/1.png")],
)
def test_corrections_are_replaced_only_with_overwrite(output, edited_path, labeller, run_label):
    run_label(output)
    original_files = snapshot_files()
    Path(edited_path).write_bytes(Path(edited_path).read_bytes() + b"\n")
    edited_files = snapshot_files()
    assert "--overwrite" in run_label(output, status=1) and snapshot_files() == edited_files
    run_label(output, "--overwrite")
    assert snapshot_files() == original_files


def test_overwrite_removes_only_its_own_stale_files(labeller, run_label, content):
    run_label("out")
    Path("out/labels/notes.md").write_text("mine")
    del content["images"][2:], content["annotations"][4:]
    run_label("out", "--overwrite")
    names = sorted(path.name for path in Path("out").glob("*/*"))
    assert names == ["0.png", "0.txt", "1.png", "1.txt", "notes.md"]


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("set.json", "is the input"),
        ("link.json", "is the input"),
        ("images/set.json", "not written by maskrt label"),
        ("images", "contains the input"),
        (".", "contains the input"),
        ("other", "not written by maskrt label"),
        ("out.yaml", ".json file or a directory"),
    ],
)
def test_other_files_are_never_overwritten(output, message, labeller, run_label, content):
    Path("link.json").symlink_to(save_annotations(Path(), content))
    Path("other").mkdir()
    Path("other/data.yaml").write_text("mine")
    files = snapshot_files()
    assert message in run_label(output, "--overwrite", status=1)
    assert snapshot_files() == files and not labeller.prompts


def test_outputs_do_not_join_the_input(labeller, run_cli, content):
    Path("images/0.txt").write_text("1 .5 .5 .5 .5")
    command = "label", "--images", "images", "--annotations", "images", "-o"
    assert "inside the input" in run_cli(*command, "images/out", status=1)
    for _ in range(2):
        assert "of 3 images" in run_cli(*command, "images/out.json")
    assert [c["name"] for c in read_json("images/out.json")["categories"]] == ["0", "1"]


def test_failed_images_keep_their_annotations(labeller, run_label, content):
    Path("images/0.png").write_bytes(Path("images/0.png").read_bytes()[:200])
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open("images/1.png").save("images/1.png", exif=exif)
    messages = run_label(status=1)
    assert "2 of 3 images failed" in messages and "EXIF rotation" in messages
    annotations = read_json("out.json")["annotations"]
    assert ["segmentation" in annotation for annotation in annotations] == [False] * 4 + [True] * 2
    run_label("yolo", status=1)
    assert sorted(path.name for path in Path("yolo").glob("*/*")) == ["2.png", "2.txt"]


def test_images_outside_the_directory_are_copied_into_the_output(labeller, run_label, content):
    Path("images/0.png").rename("outside.png")
    content["images"][0]["file_name"] = "../outside.png"
    run_label("out")
    assert Path("out/images/outside.png").is_file() and Path("out/labels/outside.txt").is_file()
    Path("images/2.png").rename("images/1.jpg")
    content["images"][2]["file_name"] = "1.jpg"
    assert "share the label file" in run_label("other", status=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--head", "mdnn"], "head must be one of portable"),
        (["--head", "portable", "--sam", "any"], "pass one of them"),
        (["--mask-format", "rle"], "only polygons"),
    ],
)
def test_invalid_options_are_rejected(options, message, run_label):
    assert message in run_label("out", *options, status=1)


def test_normalized_boxes_are_rejected(labeller, run_label, content):
    for annotation in content["annotations"]:
        annotation["bbox"] = [0.1, 0.2, 0.5, 0.5]
    assert "in pixels" in run_label(status=1)


def test_training_set_has_reliable_masks_and_keeps_corrections(red_box_bundle):
    (images := Path("images")).mkdir()
    for index, right in enumerate((50, 90, 100)):
        pixels = make_red_box_image(96, 128, (10, 20, right, 60))
        Image.fromarray(pixels).save(images / f"{index}.png")
    Image.new("RGB", (9, 9)).save(images / "empty.png")
    (images / "z.png").write_bytes(b"damaged")
    labeller = FakeLabeller()
    labeller.batch_size = 4
    boxes = detect_boxes(Bundle.read(red_box_bundle), images)
    document = label_training_set(boxes, labeller, Path("labels"))
    assert [round(a.bbox[2]) for a in document.file.annotations] == [80, 90]
    assert document.to_dataset().has_masks and len(COCO(document.source).anns) == 3
    assert label_training_set(boxes, labeller, Path("labels")).source == Path("labels/masks.json")
    document.source.write_text("corrected")
    assert label_training_set(boxes, labeller, Path("labels")).source.name == "masks-2.json"
    assert document.source.read_text() == "corrected" and len(labeller.prompts) == 3
