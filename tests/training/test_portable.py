import numpy as np
import onnx
import pytest
from PIL import Image

from maskrt.export.presets.dct import compute_dct_dictionary
from maskrt.export.presets.pretrained_heads import map_class_embedding
from maskrt.kernels import decode_masks

torch = pytest.importorskip("torch")
from maskrt.training.portable import augmentation, labelling
from maskrt.training.portable.dataset import (
    Shard,
    Source,
    concatenate_shards,
    decode_shard,
    encode_png,
    make_sample,
)
from maskrt.training.portable.onnx_export import PortableHead
from maskrt.training.portable.polygons import generate_polygons
from maskrt.training.portable.sources import read_coco_boxes
from maskrt.training.portable.trainer import Trainer, compute_sampling_weights, measure_iou


class BrightnessNetwork(torch.nn.Module):
    """Predicts the bright pixels of a crop if `gain` is positive, and the dark ones otherwise."""

    crop_size = 64

    def __init__(self, gain):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(gain))

    def forward(self, crops, class_indices):
        brightness = torch.nn.functional.avg_pool2d(crops.mean(1, keepdim=True), 2)
        return (brightness - 128) * self.gain


def make_triangle(left, top, right, bottom):
    """A (90, 120) mask that every flip and transposition changes."""
    y, x = np.mgrid[:90, :120] + 0.5
    u, v = (x - left) / (right - left), (y - top) / (bottom - top)
    return (u > 0.4 * v) & (v > 0) & (u + 0.6 * v < 1)


def make_shard(boxes, source=Source.COCO):
    masks = [make_triangle(*box) for box in boxes]
    return decode_shard(
        [make_sample(encode_png(Image.fromarray(mask)), [mask], [1], source) for mask in masks]
    )


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def test_coefficients_decode_to_the_logits_inside_each_box():
    boxes = np.array([[10, 5, 70, 80], [30, 40, 120, 90]], np.float32)
    masks = np.array([make_triangle(*box) for box in boxes])
    images = torch.from_numpy(masks[:, None].repeat(3, 1) * np.uint8(255))
    unit_boxes = torch.from_numpy(boxes / np.float32([120, 90] * 2))[:, None]
    with torch.no_grad():
        head = PortableHead(BrightnessNetwork(0.02), frequency_count=24)
        coefficients = head(images, unit_boxes, torch.zeros(2, 1))[:, 0].numpy()
    decoded = decode_masks(coefficients, compute_dct_dictionary(24), boxes, (90, 120)).dense()
    assert min(map(compute_iou, decoded, masks)) > 0.97


def test_labels_select_the_embedding_rows_of_their_coco_classes():
    table = onnx.numpy_helper.from_array(np.arange(81)[:, None], "net.class_embedding.weight")
    head = onnx.ModelProto(graph=onnx.GraphProto(initializer=[table]))
    map_class_embedding(head, ["Traffic_Light", "bolt", "motorbike", "person", "toothbrush"])
    assert onnx.numpy_helper.to_array(head.graph.initializer[0])[:, 0].tolist() == [10, 0, 4, 1, 80]


def test_augmented_targets_stay_aligned_with_their_crops(monkeypatch):
    monkeypatch.setattr(augmentation, "_jitter_colours", lambda crops: crops)
    torch.manual_seed(0)
    shard = make_shard([(10, 5, 70, 80), (30, 40, 120, 90), (0, 0, 50, 60)])
    image_indices, boxes, masks, _, _ = (values[torch.arange(120) % 3] for values in shard.objects)
    crops, targets = augmentation.augment_objects(shard.images[image_indices], masks, boxes, 64)
    is_bright = BrightnessNetwork(1.0)(crops, None) > 1  # the letterbox's grey gives 0
    ious = np.array(list(map(compute_iou, is_bright, targets > 0.5)))
    assert np.mean(ious > 0.93) > 0.9  # the others have another object as their background
    assert len({target.numpy().tobytes() for target in targets}) > 100


def test_saved_shards_concatenate_with_each_object_on_its_own_image(tmp_path):
    make_shard([(10, 5, 70, 80), (30, 40, 120, 90)]).save(tmp_path / "first")
    dataset = concatenate_shards(
        [Shard.load(tmp_path / "first", "cpu"), make_shard([(0, 0, 50, 60)])]
    )
    assert dataset.objects.image_indices.tolist() == [0, 1, 2]
    assert measure_iou(BrightnessNetwork(1.0), dataset, torch.arange(3), use_classes=True) > 0.93


def test_training_corrects_a_network_and_never_samples_validation_objects():
    torch.manual_seed(0)
    validation = make_shard([(30, 40, 120, 90)], Source.VALIDATION)
    dataset = concatenate_shards([make_shard([(10, 5, 70, 80)]), validation])
    weights = compute_sampling_weights(dataset.objects)
    assert weights[0] > 0 and weights[1] == 0
    network, rows = BrightnessNetwork(-1e-5), torch.tensor([1])
    assert measure_iou(network, dataset, rows, use_classes=False) < 0.1
    *_, elapsed_fraction = Trainer(network, "cpu", 4, use_compiler=False).train(dataset, 0.05)
    assert elapsed_fraction >= 1 and measure_iou(network, dataset, rows, use_classes=False) > 0.9


def test_a_model_labelled_mask_is_stored_in_its_tight_box_without_distant_regions():
    logits = torch.full((1, 1, 100, 100), -8.0)
    logits[..., 20:60, 30:40] = logits[..., 50:60, 30:70] = logits[..., 90:, 90:] = 8
    boxes, masks = labelling._crop_masks(logits, torch.tensor([[0.28, 0.19, 0.73, 0.6]]))
    np.testing.assert_allclose(boxes, [[0.3, 0.2, 0.7, 0.6]], atol=0.003)
    expected = np.zeros(masks.shape[1:], bool)
    expected[:, : len(expected) // 4] = expected[-len(expected) // 4 :] = True
    assert compute_iou(masks[0].numpy() > 127, expected) > 0.95


def test_polygons_include_objects_at_the_edge_and_objects_inside_the_image():
    boxes = np.concatenate([sample.boxes for sample in generate_polygons(60)])
    touches_edge = ((boxes == 0) | (boxes == 1)).any(1)
    assert len(boxes) == 60 and 10 < touches_edge.sum() < 55


def test_box_images_are_ranked_by_class_rarity_and_exclude_given_images(tmp_path, monkeypatch):
    monkeypatch.setattr("maskrt.training.portable.sources._ROUND_SIZE", 1)
    labels = {
        "two_people": "0 .25 .5 .5 1\n0 .75 .5 .5 1\n",
        "person": "0 .5 .5 .5 .5\n",
        "zebra": "22 .5 .25 .5 .5\n",
        "too_small": "5 .5 .5 .01 .01\n",
        "excluded": "7 .5 .5 .5 .5\n",
    }
    for stem, text in labels.items():
        (tmp_path / f"{stem}.txt").write_text(text)
        (tmp_path / f"{stem}.jpg").write_text(stem)
    samples = list(read_coco_boxes(tmp_path, tmp_path, {"excluded"}))
    assert [sample.image for sample in samples] == [b"two_people", b"zebra", b"person"]
    assert samples[1].class_indices.tolist() == [23]
    assert samples[1].boxes.tolist() == [[0.25, 0, 0.75, 0.5]]
