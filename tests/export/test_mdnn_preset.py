import json

import numpy as np
import pytest
from scipy import ndimage
from skimage import data

import maskrt
from maskrt import Masks
from maskrt.benchmarks.saliency import compute_matched_precisions
from maskrt.core.files import compute_sha256
from maskrt.media.datasets.label_maps import find_pairs
from maskrt.media.images import read_image, sample_photos
from support.shared import get_shared_path


@pytest.fixture(scope="module")
def model():
    return maskrt.load()


def test_readme_first_command_segments_the_samples(run_cli, tmp_path):
    run_cli("segment", "--samples", "-o", tmp_path)
    assert len(list(tmp_path.glob("*.overlay.jpg"))) == len(sample_photos())
    astronaut = json.loads((tmp_path / "results.jsonl").read_text().splitlines()[0])
    left, top, right, bottom = astronaut["instances"][0]["box"]
    assert left < 200 < 260 < right and top < 100 < 300 < bottom


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (30, 90, 200)])
@pytest.mark.parametrize("noise", [0, 3])
def test_a_blank_image_gives_no_instances(model, colour, noise):
    image = (
        np.random.default_rng(0).normal(colour, noise, (300, 400, 3)).clip(0, 255).astype(np.uint8)
    )
    assert len(model(image)) == 0


@pytest.mark.parametrize("load_texture", [data.brick, data.grass, data.gravel])
def test_a_texture_gives_no_instances(model, load_texture):
    assert len(model(load_texture()[..., None].repeat(3, axis=2))) == 0


def test_an_object_that_fills_the_frame_is_found(model):
    cat = read_image(next(path for path in sample_photos() if "chelsea" in path.name))
    assert model(cat).masks.dense().any(axis=0).mean() > 0.7


@pytest.mark.slow
def test_ecssd_saliency_is_accurate_and_single_objects_are_not_split(
    run_cli, tmp_path, monkeypatch
):
    # The instance counts are recorded during `eval`, so that each image is segmented once.
    instance_counts = {}
    segment = maskrt.Model.__call__

    def segment_and_record(model, image, **options):
        instances = segment(model, image, **options)
        instance_counts[compute_sha256(image.tobytes())] = len(instances)
        return instances

    monkeypatch.setattr(maskrt.Model, "__call__", segment_and_record)
    images = get_shared_path("data/ecssd/images")
    masks = get_shared_path("data/ecssd/masks")
    run_cli("eval", "--images", images, "--annotations", masks, "--json", tmp_path / "r.json")
    metrics = json.loads((tmp_path / "r.json").read_text())
    assert metrics["saliency"]["max_f"] >= 0.925 and metrics["saliency"]["mae"] <= 0.042
    assert metrics["instances"] is None
    counts = [
        instance_counts[compute_sha256(image.tobytes())]
        for image, ground_truth in (pair.read() for pair in find_pairs(images, masks))
        if ndimage.label(ground_truth.labels, np.ones((3, 3)))[1] == 1
    ]
    assert np.mean(np.equal(counts, 1)) >= 0.8


@pytest.mark.slow
def test_pedestrian_ap_exceeds_connected_components(model):
    model_precisions = []
    baseline_precisions = []
    for pair in find_pairs(
        get_shared_path("data/pedestrians/images"), get_shared_path("data/pedestrians/masks")
    ):
        image, ground_truth = pair.read()
        instances = model(image)
        regions, region_count = ndimage.label(instances.saliency > 0.5)
        model_precisions.append(compute_matched_precisions(instances.masks, ground_truth.labels))
        baseline_precisions.append(
            compute_matched_precisions(
                Masks.from_dense(regions == np.arange(1, region_count + 1)[:, None, None]),
                ground_truth.labels,
            )
        )
    ap, baseline_ap = (
        np.concatenate(precisions)[:, 0].mean()
        for precisions in (model_precisions, baseline_precisions)
    )
    assert ap >= 0.55 and ap >= baseline_ap + 0.10
