import json
from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageDraw

import maskrt
from maskrt import MaskrtError
from maskrt.media.images import read_image
from support.dinov2 import make_narrow_dinov2
from support.discs import write_dataset

torch = pytest.importorskip("torch")
import safetensors.torch

from maskrt.export.networks.paper import DSN
from maskrt.training.mdnn import paper
from maskrt.training.mdnn.composites import make_composite
from maskrt.training.mdnn.framing import make_close_up, make_empty_view
from maskrt.training.mdnn.sources import read_training_set
from support.paper_networks import make_networks_shallow


def write_discs(directory, image_count):
    """Write images in which image n has 1 + n % 2 bright discs on noise, and their masks."""
    rng = np.random.default_rng(0)
    for index in range(image_count):
        image = Image.fromarray(rng.integers(0, 70, (100, 120, 3), np.uint8))
        labels = Image.new("L", (120, 100))
        for label in range(1, 2 + index % 2):
            x, y = 55 * label - 45 + rng.integers(5), rng.integers(15, 40)
            ImageDraw.Draw(image).ellipse(
                (x, y, x + 42, y + 46), tuple(rng.integers(170, 256, 3).tolist())
            )
            ImageDraw.Draw(labels).ellipse((x, y, x + 42, y + 46), label)
        for name, content in (("images", image), ("masks", labels)):
            (directory / name).mkdir(exist_ok=True)
            content.save(directory / name / f"{index}.png")
    return "--images", directory / "images", "--annotations", directory / "masks"


def assert_segments_discs(model, directory):
    for index in range(4):
        instances = model(directory / f"images/{index}.png")
        expected_labels = np.array(Image.open(directory / f"masks/{index}.png"))
        assert len(instances) == expected_labels.max()
        for label, mask in enumerate(
            instances[np.argsort(instances.boxes[:, 0])].masks.dense(), start=1
        ):
            assert (mask & (expected_labels == label)).sum() / (
                mask | (expected_labels == label)
            ).sum() > 0.8


@pytest.mark.slow
def test_paper_networks_overfit_a_small_dataset(run_cli, tmp_path, monkeypatch):
    make_networks_shallow(monkeypatch)
    torch.manual_seed(0)
    safetensors.torch.save_file(DSN(5).state_dict(), tmp_path / "dsn.safetensors")
    arguments = (
        "fit",
        "mdnn-paper",
        *write_discs(tmp_path, 4),
        "--size",
        68,
        "--dsn",
        tmp_path / "dsn.safetensors",
        "-o",
        tmp_path / "bundle",
    )
    output = run_cli(*arguments, "--epochs", 6)
    assert "DFCN, epoch 6" in output
    model = maskrt.load(tmp_path / "bundle")
    counts = model.pipeline.infer([read_image(tmp_path / f"images/{n}.png") for n in range(4)])[
        "counts"
    ]
    assert counts.argmax(axis=1).tolist() == [1, 2, 1, 2]
    for index in range(4):
        instances = model(tmp_path / f"images/{index}.png")
        expected_labels = np.array(Image.open(tmp_path / f"masks/{index}.png"))
        region = instances.masks.dense().any(axis=0)
        assert (
            len(instances) == expected_labels.max()
            and (region & (expected_labels > 0)).sum() / (region | (expected_labels > 0)).sum()
            > 0.85
        )
    assert "other data or settings" in run_cli(*arguments, "--overwrite", "--seed", 1, status=1)


def test_dsn_starts_from_the_published_densenet(tmp_path, monkeypatch):
    _, images, _, masks = write_discs(tmp_path, 1)
    monkeypatch.setattr(paper, "_train_network", lambda network, *_: network.state_dict())
    state, _ = paper.fit_networks(images, masks, tmp_path / "checkpoints")
    published = safetensors.torch.load_file(paper.DENSENET.fetch())
    assert all(torch.equal(state[key], value) for key, value in published.items())
    assert all(key.startswith(("features.se", "count")) for key in state.keys() - published.keys())


def test_resumed_training_matches_uninterrupted_training(tmp_path):
    _, images, _, masks = write_discs(tmp_path, 4)
    sources = read_training_set(images, masks, salient=True)[0].sources
    steps = []

    def train_network(directory, stop_at=None):
        def compute_loss(network, pixels, samples):
            steps.append(directory)
            if len(steps) == stop_at:
                raise KeyboardInterrupt
            return paper._compute_region_loss(lambda x: (network(x), None), pixels, samples)

        torch.manual_seed(0)
        network = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1), torch.nn.BatchNorm2d(2))
        config = paper.TrainingConfig(
            "net", 2, 32, 28, lambda epoch: 0.1 / (1 + epoch), compute_loss
        )
        return safetensors.torch.load_file(
            paper._train_network(
                network, config, sources, tmp_path / directory, "job", paper.PaperOptions(epochs=3)
            )
        )

    with pytest.raises(KeyboardInterrupt):
        train_network("stopped", stop_at=12)
    assert [path.name for path in (tmp_path / "stopped").iterdir()] == ["net.resume.safetensors"]
    torch.testing.assert_close(train_network("stopped"), train_network("uninterrupted"))
    assert steps.count("stopped") == 12 + 16 and steps.count("uninterrupted") == 24
    (tmp_path / "uninterrupted/net.resume.safetensors").unlink()
    with pytest.raises(MaskrtError, match="not from this training"):
        train_network("uninterrupted")


@pytest.mark.slow
def test_preset_heads_retrain_on_custom_images(run_cli, tmp_path):
    data = write_discs(tmp_path, 26)
    (tmp_path / "more").mkdir()
    write_dataset(tmp_path / "more", 6)
    extra_options = "--objects", tmp_path / "more", tmp_path / "more/set.json"
    make_narrow_dinov2()[1].write(tmp_path / "trunk")
    arguments = "fit", tmp_path / "trunk", *data, "-o", tmp_path / "b"
    assert "--atoms does not apply" in run_cli(*arguments, "--atoms", 8, status=1)
    output = run_cli(*arguments, *extra_options, "--views", 4, "--epochs", 10)
    assert "Validation set: 1 images" in output
    assert_segments_discs(maskrt.load(tmp_path / "b"), tmp_path)


def test_composite_labels_match_pasted_objects(tmp_path):
    _, images, _, masks = write_discs(tmp_path, 4)
    dataset = read_training_set(images, masks, salient=True)[0]
    rng = np.random.default_rng(2)
    samples = [make_composite([dataset], 128, rng) for _ in range(40)]
    assert {0, 1, 2, 3, 4} <= {sample.count for sample in samples}
    assert all(
        (sample.image.min(axis=2)[sample.labels > 0] > 100).mean() > 0.9
        for sample in samples
        if sample.count
    )


def test_close_ups_are_filled_by_a_labelled_object(tmp_path):
    _, images, _, masks = write_discs(tmp_path, 4)
    originals = [source() for source in read_training_set(images, masks, salient=True)[0].sources]
    sources = [partial(sample.resize, 300) for sample in originals]
    rng = np.random.default_rng(0)
    samples = [make_close_up(sources, rng) for _ in range(40)]
    assert np.median([(sample.labels > 0).mean() for sample in samples]) > 0.6
    assert np.mean([sample.labels[[0, -1]].any() for sample in samples]) > 0.7
    assert all((sample.image[sample.labels > 0] > 100).mean() > 0.95 for sample in samples)


def test_empty_views_contain_no_object(tmp_path):
    _, images, _, masks = write_discs(tmp_path, 4)
    sources = read_training_set(images, masks, salient=True)[0].sources
    rng = np.random.default_rng(0)
    samples = [make_empty_view(sources, 77, rng) for _ in range(40)]
    assert all(sample.salient and sample.count == 0 for sample in samples)
    crops = [sample.image for sample in samples if sample.image.shape != (77, 77, 3)]
    assert 25 < len(crops) < 40  # the others are generated textures
    assert all((image > 100).mean() < 0.01 for image in crops)


@pytest.mark.parametrize(
    ("objects", "expected_counts"),
    [
        ([(1, 30), (1, 20), (2, 25), (1, 8)], [2]),
        ([(1, 30), (2, 25), (2, 25)], []),
        ([(1, 10), (1, 10)], []),
    ],
    ids=["comparable objects of one class", "the largest is alone", "all are small"],
)
def test_groups_among_additional_objects_are_salient(tmp_path, objects, expected_counts):
    Image.new("RGB", (160, 50)).save(tmp_path / "a.png")
    annotations = [
        {
            "id": index,
            "image_id": 1,
            "category_id": category_id,
            "segmentation": [
                (np.array([0, 0, 1, 0, 1, 1, 0, 1]) * side + [40 * index, 0] * 4).tolist()
            ],
        }
        for index, (category_id, side) in enumerate(objects)
    ]
    document = {
        "images": [{"id": 1, "file_name": "a.png", "width": 160, "height": 50}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": annotations,
    }
    (tmp_path / "a.json").write_text(json.dumps(document))
    dataset = read_training_set(tmp_path, tmp_path / "a.json", salient=False)[0]
    groups = [load_group() for load_group in dataset.groups]
    assert [group.count for group in groups] == expected_counts
    assert all(group.salient for group in groups)
