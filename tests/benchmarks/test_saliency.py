import json

import numpy as np
import py_sod_metrics
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from maskrt import Masks
from maskrt.benchmarks.saliency import compute_matched_precisions, compute_saliency_metrics
from support.networks import make_red_box_image


@given(
    seed=st.integers(0, 999),
    level=st.sampled_from([-9, -0.05, 0, 0.05, 9]),
    contrast=st.sampled_from([0, 0.3, 1]),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_metrics_match_pysodmetrics(seed, level, contrast):
    rng = np.random.default_rng(seed)
    ground_truth = ndimage.gaussian_filter(rng.normal(size=(37, 52)), 3) > level
    saliency = (contrast * (0.5 * ground_truth + 0.5 * rng.random(ground_truth.shape))).astype(
        np.float32
    )
    expected = {}
    for metric in (
        py_sod_metrics.Fmeasure(),
        py_sod_metrics.MAE(),
        py_sod_metrics.Smeasure(),
        py_sod_metrics.Emeasure(),
    ):
        metric.step(np.rint(saliency * 255).astype(np.uint8), ground_truth * np.uint8(255))
        expected |= metric.get_results()
    actual = compute_saliency_metrics(saliency, ground_truth)
    np.testing.assert_allclose(actual["max_f"], expected["fm"]["curve"], atol=1e-6)
    np.testing.assert_allclose(actual["max_e"], expected["em"]["curve"], atol=1e-6)
    assert (actual["mae"], actual["s"]) == pytest.approx(
        (expected["mae"], expected["sm"]), abs=1e-6
    )


def test_region_ap_sums_the_precision_of_matches():
    labels = np.zeros((1, 100), np.uint8)
    labels[0, :10] = 1
    labels[0, 20:40] = 2
    labels[0, 50:60] = 3
    masks = np.zeros((4, 1, 100), bool)
    masks[0, 0, :16] = masks[1, 0, 20:36] = masks[2, 0, 56:70] = masks[3, 0, 90:] = True
    # IoU 10/16 with precision 10/16; IoU 16/20 with precision 1; IoU 4/20.
    assert compute_matched_precisions(Masks.from_dense(masks), labels).tolist() == [
        [0.625, 0],
        [1, 1],
        [0, 0],
    ]
    assert not compute_matched_precisions(Masks.from_dense(masks[:0]), labels).any()


def test_detector_is_evaluated_on_a_directory_of_label_maps(run_cli, red_box_bundle, tmp_path):
    y, x = np.indices((96, 128))
    labels = ((x >= 10) & (y < 80) & (y - 20 > x - 10)).astype(np.uint8)
    labels[:9, 100:] = 2
    for directory, pixels in (
        ("images", make_red_box_image(96, 128, (10, 20, 70, 80))),
        ("masks", labels),
    ):
        (tmp_path / directory).mkdir()
        Image.fromarray(pixels).save(tmp_path / directory / "a.png")
    run_cli(
        "eval",
        "-m",
        red_box_bundle,
        "--images",
        tmp_path / "images",
        "--annotations",
        tmp_path / "masks",
        "--json",
        tmp_path / "r.json",
    )
    metrics = json.loads((tmp_path / "r.json").read_text())
    assert metrics["saliency"] is None and metrics["instances"]["ap_r70"] == pytest.approx(
        0.5, abs=0.02
    )
