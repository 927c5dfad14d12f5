"""MDNN post-processing, on network outputs with a known expected result."""

import functools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import ndimage

from maskrt import MaskrtError
from maskrt.core.manifest import Graph, Manifest, Preprocessing, SalientSettings
from maskrt.runtime.backends.cpu import CpuBackend
from maskrt.runtime.backends.gpu import GpuBackend
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.model import Model
from maskrt.runtime.pipelines.mdnn import MdnnPipeline
from maskrt.runtime.settings import Settings
from support.networks import make_colour_mdnn
from support.votes import make_perfect_votes, paint_labels

SIDE = 170
# The first two boxes are adjacent.
BOXES = np.array([[0.1, 0.2, 0.4, 0.9], [0.4, 0.3, 0.6, 0.8], [0.7, 0.1, 0.95, 0.5]])


def make_scene(height, width, boxes=BOXES):
    """Labels, and an image with object n in channel n."""
    labels = paint_labels(height, width, boxes)
    return labels, (255 * np.eye(len(boxes) + 3, 3)[labels]).astype(np.uint8)


@functools.cache
def make_pipeline(device, clustering="boxes", **options):
    def run_networks(inputs):
        """Exact outputs for images from `make_scene`."""
        (planes,) = device.download(inputs["image"])
        labels = np.where(planes.sum(0) > 127, planes.argmax(0), -1)
        outputs = {
            "counts": np.eye(5)[labels.max() + 1],
            "saliency": 0.05 + 0.9 * (labels[None] >= 0),
        }
        # The CRF may add a pixel beside an object, for which a trained network also votes.
        _, (y, x) = ndimage.distance_transform_edt(labels < 0, return_indices=True)
        outputs["features"] = make_perfect_votes(labels)[:, y, x]
        return {name: device.upload(value[None], np.float32) for name, value in outputs.items()}

    manifest = Manifest(
        pipeline="mdnn",
        labels=("object",),
        preprocessing=Preprocessing(SIDE, SIDE),
        graphs=dict.fromkeys(("dsn", "dfcn"), Graph("none", (), ())),
        files={"none": ""},
        salient=SalientSettings(0, clustering),
    )
    settings = Settings(**options)
    # The networks read from the device, so a GPU runs the steps uncaptured.
    backend = GpuBackend(settings, "none", "GPU") if device.name == "cuda" else CpuBackend()
    return MdnnPipeline(
        Bundle(manifest, {"none": b""}), backend, settings, lambda role: run_networks
    )


@pytest.mark.parametrize("clustering", ["boxes", "spectral"])
@settings(max_examples=4)
@given(height=st.integers(170, 1500), width=st.integers(170, 1500))
@example(height=197, width=6001)
@example(height=313, width=574)
def test_known_shapes_map_to_source_pixels_at_any_size(device, clustering, height, width):
    labels, image = make_scene(height, width)
    (instances,) = make_pipeline(device, clustering)([image])
    instances = instances[np.argsort(instances.boxes[:, 0])]
    masks = instances.masks.dense()
    sides = np.array([width, height] * 2)
    assert instances.labels == ["object"] * 3 and masks.sum(axis=0).max() == 1
    assert (np.abs(instances.boxes - BOXES * sides) <= 2 * sides / SIDE + 1).all()
    for label, mask in enumerate(masks):
        assert (mask & (labels == label)).sum() / (mask | (labels == label)).sum() > 0.88
    assert instances.saliency.shape == (height, width) and instances.saliency.dtype == np.float32
    assert np.abs(instances.saliency - (labels >= 0)).mean() < 0.03
    assert (instances.scores > 0.85).all() and (instances.scores < 0.951).all()


@pytest.mark.parametrize("clustering", ["boxes", "spectral"])
@pytest.mark.parametrize("colour", [0, 255])
@pytest.mark.parametrize("size", [(1, 1), (50, 70)])
def test_blank_image_has_no_instances(device, clustering, colour, size):
    (instances,) = make_pipeline(device, clustering)([np.full((*size, 3), colour, np.uint8)])
    assert instances.masks.dense().shape == (0, *size) and instances.saliency.max() < 0.01


@pytest.mark.parametrize("clustering", ["boxes", "spectral"])
@pytest.mark.parametrize("count", [1, 2, 6])
def test_count_setting_determines_the_instance_count(device, clustering, count):
    labels, image = make_scene(200, 200)
    (instances,) = make_pipeline(device, clustering, count=count)([image])
    assert (
        len(instances) == count
        and (instances.masks.dense().any(axis=0) == (labels >= 0)).mean() > 0.97
    )


def test_box_clustering_needs_features_that_are_boxes():
    with pytest.raises(MaskrtError, match="not boxes"):
        Model(make_colour_mdnn(), "cpu", Settings(clustering="boxes"))
