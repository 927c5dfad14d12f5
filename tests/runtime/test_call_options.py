"""The class filter, and options for each call and each image."""

import json

import pytest
from PIL import Image

from maskrt import MaskrtError
from maskrt.runtime.model import Model
from maskrt.runtime.settings import Settings
from support.fake_gpu import provide_engine
from support.networks import (
    make_grid_detector,
    make_grid_image,
    make_red_box_image,
    make_voting_image,
    make_voting_mdnn,
)
from support.segmenter import CANDIDATE_COUNT, make_image, make_segmenter

DETECTOR = make_grid_detector()
IMAGE = make_grid_image(40)


@pytest.fixture
def load(device, monkeypatch):
    engine = provide_engine("onnxruntime", device, monkeypatch) if device.name == "cuda" else None
    return lambda bundle, **options: Model(bundle, device.name, Settings(engine=engine, **options))


def test_each_image_of_a_batch_has_its_own_options(load):
    model = load(DETECTOR, batch_size=4, max_instances=3, classes="odd")
    everything = model(IMAGE, classes=[0, 1], max_instances=1000)
    odd, even = (everything[everything.class_ids == class_id] for class_id in (1, 0))
    cases = [
        ({}, odd[:3]),  # the filter precedes the limit
        ({"classes": ["Even"], "max_instances": 99}, even),
        ({"conf": 0.8, "max_instances": 99}, odd[odd.scores > 0.8]),
        ({"classes": []}, odd[:0]),
        ({"classes": ("odd", 0), "max_instances": 17}, everything[:17]),
        ({}, odd[:3]),
    ]
    options = [model.make_options(**keywords) for keywords, _ in cases]
    results = model.predict_batch([IMAGE] * len(cases), options)
    assert len(everything) == 40 and 3 < len(cases[2][1]) < len(odd)
    assert [item.records() for item in results] == [item.records() for _, item in cases]


def test_boxes_in_the_padding_do_not_count_towards_the_limit(load):
    model = load(make_segmenter("prototypes", letterbox=True), iou=1)
    image = make_image(40, 200)
    everything = model(image)
    assert 3 < len(everything) < CANDIDATE_COUNT
    for limit in range(1, len(everything) + 1):
        assert model(image, max_instances=limit).records() == everything[:limit].records()


def test_scores_from_box_conf_to_conf_have_empty_masks(load):
    model = load(DETECTOR, batch_size=2, conf=0.7)
    options = model.options._replace(box_conf=0.1)
    expected = model(IMAGE)
    for actual in model.predict_batch([IMAGE, IMAGE], [options, options]):
        assert 16 < len(expected) < len(actual) == 40
        assert actual[: len(expected)].records() == expected.records()
        assert not actual.masks.areas()[len(expected) :].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conf": 25}, "conf must be a number from 0 to 1"),
        ({"conf": True}, "conf"),
        ({"iou": float("nan")}, "iou"),
        ({"max_instances": 10**400}, "max_instances"),
        ({"classes": ["evn"]}, "did you mean 'even'"),
        ({"classes": 2}, "IDs are 0 to 1"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(MaskrtError, match=message):
        Model(DETECTOR, "cpu")(IMAGE, **options)
    with pytest.raises(MaskrtError, match=message):
        Model(DETECTOR, "cpu", Settings(**options))


def test_predict_batch_needs_valid_options_for_every_image():
    model = Model(DETECTOR, "cpu")
    with pytest.raises(MaskrtError, match="options for 2 images, got 1"):
        model.predict_batch([IMAGE, IMAGE], [model.options])
    for change in ({"class_ids": (2,)}, {"max_instances": 0}, {"box_conf": -1}):
        with pytest.raises(MaskrtError, match="make_options"):
            model.predict_batch([IMAGE], [model.options._replace(**change)])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--classes", "decoy"], ["decoy"]),
        (["--classes", " 1, "], ["wedge"]),
        (["--classes", 'Decoy, "wedge"'], ["wedge", "decoy"]),
        (["--classes", "0", "--classes", "1"], ["wedge", "decoy"]),
    ],
)
def test_command_line_filters_classes(run_segment, tmp_path, output_directory, arguments, expected):
    Image.fromarray(make_red_box_image(96, 128, (20, 20, 60, 62))).save(tmp_path / "a.png")
    run_segment(tmp_path / "a.png", "--conf", 0.05, "--no-overlays", *arguments)
    line = json.loads((output_directory / "results.jsonl").read_text())
    assert [item["label"] for item in line["instances"]] == expected


def test_mdnn_takes_options_for_each_image(load):
    model = load(make_voting_mdnn(), batch_size=4, max_instances=1)
    cases = {}, {"max_instances": 9}, {"classes": []}, {"conf": 1, "classes": "object"}
    options = [model.make_options(**keywords) for keywords in cases]
    assert list(map(len, model.predict_batch([make_voting_image(3)] * 4, options))) == [1, 3, 0, 0]
