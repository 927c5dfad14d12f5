import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from maskrt.export.presets import pretrained_heads
from maskrt.export.presets.box_masker import load_box_masker
from maskrt.media.images import read_image, sample_photos
from maskrt.runtime.engines.onnx_runtime import CpuEngine
from support.discs import write_dataset

torch = pytest.importorskip("torch")
from maskrt.training.portable.large.__main__ import main
from maskrt.training.portable.large.frozen import make_feature_graph
from maskrt.training.portable.large.trainer import compute_sampling_probabilities


def test_the_frozen_logits_of_a_mirrored_box_are_mirrored():
    inputs = {
        "image": read_image(sample_photos()[0]).transpose(2, 0, 1)[None],
        "kept_boxes": np.float32([[[0.1, 0.05, 0.7, 0.9], [0.7, 0.05, 0.1, 0.9]]]),
        "patches": np.zeros((2, 8, 8, 1536), np.float32),
    }
    first, second = CpuEngine(make_feature_graph().SerializeToString())(inputs)["logits"]
    np.testing.assert_allclose(first[:, ::-1], second, atol=0.01)
    assert np.abs(first - second).max() > 1


def test_sampling_favours_rare_classes_and_large_objects():
    examples = {
        "class_index": np.array([1, 1, 2, 0]),
        "style": np.array([0, 1, 0, 2]),
        "size": np.array([20, 90, 90, 90]),
    }
    small, common, rare, salient = compute_sampling_probabilities(examples)
    assert small < common < rare
    assert (small + common + rare, salient) == pytest.approx((0.8, 0.2))


@pytest.mark.slow
def test_the_command_writes_a_head_that_loads_and_segments(tmp_path, monkeypatch):
    write_dataset(tmp_path, 3)
    mask = np.tri(90, 120, -30, bool) & (np.arange(90) < 80)[:, None]
    for name in ("images", "masks", "portable-large"):
        (tmp_path / name).mkdir()
    Image.fromarray(mask).save(tmp_path / "masks/a.png")
    Image.fromarray(mask).convert("RGB").save(tmp_path / "images/a.png")
    arguments = "--coco . set.json --salient images masks --steps 3 --decoders 1"
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, [*arguments.split(), "-o", "portable-large/head.onnx"])
    assert result.exit_code == 0, result.exception
    monkeypatch.setattr(pretrained_heads, "PRETRAINED_HEADS_DIRECTORY", tmp_path)
    masker = load_box_masker("portable-large")
    (actual,) = masker("images/a.png", [[0, 30, 50, 80]]).dense()
    assert (actual & mask).sum() / (actual | mask).sum() > 0.8
