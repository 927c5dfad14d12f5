import functools
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

import maskrt
from maskrt import MaskrtError
from maskrt.export.importers.darknet import import_darknet
from maskrt.export.importers.end_to_end import import_end_to_end
from maskrt.runtime.model import Model
from maskrt.runtime.settings import Settings
from support.darknet import write_darknet
from support.fake_gpu import provide_engine
from support.networks import make_red_box_image, write_red_box_network

IMAGES = [make_red_box_image(50 + 7 * i, 90, (5 + i, 9, 60, 40 + i)) for i in range(6)] + [
    make_red_box_image(9, 9, (0, 0, 0, 0))
]


@pytest.fixture
def load_red_box_model(device, tmp_path, monkeypatch):
    files = write_red_box_network(tmp_path)
    engine = provide_engine("onnxruntime", device, monkeypatch) if device.name == "cuda" else None

    @functools.cache
    def load_red_box_model(letterbox):
        bundle = import_end_to_end(**files, letterbox=letterbox)
        return Model(bundle, device.name, Settings(engine=engine))

    return load_red_box_model


@given(
    height=st.integers(60, 900),
    width=st.integers(60, 900),
    letterbox=st.booleans(),
    seed=st.integers(0, 99),
)
@example(height=61, width=9001, letterbox=False, seed=0)
@example(height=9001, width=61, letterbox=False, seed=0)
def test_known_shape_maps_to_source_pixels_at_any_size(
    load_red_box_model, height, width, letterbox, seed
):
    normalized_box = np.random.default_rng(seed).uniform([0, 0, 0.7, 0.7], [0.3, 0.3, 1, 1])
    box = (normalized_box * [width, height, width, height]).astype(int)
    (instances,) = load_red_box_model(letterbox)([make_red_box_image(height, width, box)])
    assert (instances.labels, instances.size) == (["wedge"], (height, width))
    # The box is accurate to half a pixel of the network's input.
    pixel_size = np.array([width / 128, height / 96])
    pixel_size = np.full(2, pixel_size.max() * 1.2) if letterbox else pixel_size
    assert (np.abs(instances.boxes[0] - box) <= np.tile(pixel_size, 2) / 2 + 0.01).all()
    left, top, right, bottom = instances.boxes[0].astype(float)
    y, x = np.indices((height, width)) + 0.5
    x, y = (x - left) / (right - left), (y - top) / (bottom - top)
    wedge = (x >= 0) & (y < 1) & (y > x)
    is_unambiguous = np.abs(y - x) > 1 / 128
    np.testing.assert_array_equal(instances.masks.dense()[0][is_unambiguous], wedge[is_unambiguous])


@pytest.mark.parametrize("letterbox", [False, True])
@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 1), (2, 3)])
def test_the_smallest_and_thinnest_images_work(load_red_box_model, size, letterbox):
    (instances,) = load_red_box_model(letterbox)([make_red_box_image(*size, (0, 0, 9999, 9999))])
    assert instances.boxes.tolist() == [[0, 0, size[1], size[0]]]
    assert instances.masks.dense().shape == (1, *size)


def test_all_image_input_types_give_the_same_result(red_box_bundle, tmp_path):
    image = IMAGES[0]
    exif = Image.Exif()
    path = tmp_path / "Ünï.PNG"
    exif[0x0112] = 6
    Image.fromarray(np.rot90(image)).save(path, exif=exif)
    data = path.read_bytes()
    model = maskrt.load(red_box_bundle)
    inputs = [
        path,
        str(path),
        data,
        Image.open(io.BytesIO(data)),
        np.asfortranarray(image),
        image / 255,
    ]
    expected = model(image).records()
    assert len(expected) == 1 and model([]) == []
    assert all(
        instances.records() == expected for instances in [*map(model, inputs), *model(inputs)]
    )


def test_batching_and_threading_do_not_change_results(red_box_bundle):
    model = maskrt.load(red_box_bundle)
    expected = [model(image).records() for image in IMAGES]
    assert [len(records) for records in expected] == [1] * 6 + [0]
    assert [
        instances.records() for instances in maskrt.load(red_box_bundle, batch_size=4)(IMAGES)
    ] == expected
    with ThreadPoolExecutor(8) as pool:
        assert [instances.records() for instances in pool.map(model, IMAGES * 20)] == expected * 20


def test_each_box_gets_its_own_coefficients(red_box_bundle):
    instances = maskrt.load(red_box_bundle, conf=0.05)(
        make_red_box_image(96, 128, (20, 20, 60, 62))
    )
    assert instances.labels == ["wedge", "decoy"]
    assert instances.masks.areas().tolist() == [pytest.approx(40 * 42 / 2, abs=3), 20 * 21]
    assert maskrt.load(red_box_bundle, conf=0.05, max_instances=1)(IMAGES[0]).labels == ["wedge"]


def test_bundle_without_a_head_returns_boxes_and_logs_how_to_add_masks(tmp_path, caplog):
    import_darknet(**write_darknet(tmp_path)).write(tmp_path / "bundle")
    instances = maskrt.load(tmp_path / "bundle", conf=0.01)(IMAGES[0])
    assert len(instances) > 0 and instances.masks is None and instances.records()[0]["mask"] is None
    assert "--head portable" in caplog.text


@pytest.mark.parametrize(
    "options",
    [
        {"conf": 25},
        {"conf": "0.3"},
        {"iou": float("nan")},
        {"max_instances": 0},
        {"threads": 1.5},
        {"device": "gpu"},
        {"engine": "tvm"},
        {"count": 2},
    ],
)
def test_invalid_settings_are_rejected(red_box_bundle, options):
    with pytest.raises(MaskrtError, match=next(iter(options))):
        maskrt.load(red_box_bundle, **options)


def test_an_unknown_model_lists_the_presets():
    with pytest.raises(MaskrtError, match="usd-yolov4-tiny"):
        maskrt.load("usd-yolo")
