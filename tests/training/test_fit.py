import shutil
from itertools import islice
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import maskrt
from maskrt import MaskrtError
from maskrt.core.manifest import Preprocessing
from maskrt.export.importers.darknet import import_darknet
from maskrt.export.presets.pretrained_heads import load_pretrained_head
from maskrt.media.datasets.coco import encode_annotation_rle, import_mask_tools, read_dataset
from maskrt.runtime.engines.onnx_runtime import CpuEngine
from maskrt.runtime.model import Model
from support.darknet import write_darknet
from support.discs import save_annotations, write_dataset

torch = pytest.importorskip("torch")
from maskrt.export.networks.box_sampling import sample_boxes
from maskrt.training.cache import open_cache
from maskrt.training.objects import read_scenes
from maskrt.training.onnx_module import OnnxModule
from maskrt.training.options import UsdOptions
from maskrt.training.portable.dataset import Objects, Shard, Source
from maskrt.training.usd.example_buffer import ExampleBuffer
from maskrt.training.usd.fit import fit_usd
from maskrt.training.usd.sources import ChunkSource, SceneReader
from maskrt.training.usd.views import make_views


@pytest.mark.parametrize(("grid", "mode"), [(16, "bilinear"), (1, "nearest")])
def test_sampling_matches_pytorchs_grid_sample(grid, mode):
    torch.manual_seed(0)
    maps = torch.randn(2, 9, 13, 5)
    boxes = torch.rand(2, 4, 2, 2).sort(dim=2).values.flatten(2)
    boxes[0, 0] = torch.tensor([0.0, 0.0, 1.0, 0.99])
    actual = sample_boxes(maps, boxes, grid)
    for row_index, (left, top, right, bottom) in enumerate(boxes.flatten(0, 1).tolist()):
        theta = torch.tensor(
            [[[right - left, 0, left + right - 1], [0, bottom - top, top + bottom - 1]]]
        )
        points = torch.nn.functional.affine_grid(theta, [1, 1, grid, grid], align_corners=False)
        planes = maps[row_index // 4].permute(2, 0, 1)[None]
        expected = torch.nn.functional.grid_sample(
            planes, points, mode, "border", align_corners=False
        )
        torch.testing.assert_close(actual[row_index], expected[0], atol=1e-4, rtol=0)


def test_sampling_a_large_box_matches_antialiased_resizing():
    maps = torch.randn(1, 40, 27, 3, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.interpolate(
        maps.permute(0, 3, 1, 2), 8, mode="bilinear", antialias=True
    )
    torch.testing.assert_close(sample_boxes(maps, torch.tensor([[[0.0, 0, 1, 1]]]), 8), expected)


@pytest.mark.parametrize("letterbox", [False, True])
def test_targets_match_the_objects_in_random_views(tmp_path, letterbox):
    write_dataset(tmp_path, 24)
    dataset = read_dataset(tmp_path, tmp_path / "set.json", ["disc", "wedge"])
    (chunk,) = SceneReader(dataset).read_chunk(read_scenes(dataset)[0], 160)
    torch.manual_seed(0)
    views = make_views(chunk, Preprocessing(128, 160, letterbox=letterbox, pad_value=0))
    rows = views.is_visible.nonzero()[:, 0]
    boxes = views.jitter_boxes()[rows]
    brightness = views.images[chunk.image_indices[rows]].float().mean(1)[..., None]
    is_object = sample_boxes(brightness, boxes[:, None], 32)[:, 0] > 115
    agreement = (is_object == (views.crop_targets(rows, boxes, 32) > 0.5)).float().mean((1, 2))
    assert 24 < len(rows) < 48 and agreement.min() > 0.85 and agreement.mean() > 0.94


def test_full_example_buffer_replaces_its_oldest_examples():
    buffer = ExampleBuffer(np.dtype([("class_id", np.int32)]), 100, max_bytes=20, device="cpu")
    for class_ids in [0, 1, 2], [3, 3, 3, 3]:
        buffer.add_examples({"class_id": torch.tensor(class_ids, dtype=torch.int32)})
    torch.manual_seed(0)
    frequencies = buffer.columns["class_id"][buffer.sample_rows(3000)].bincount() / 3000
    np.testing.assert_allclose(frequencies, [0, 0, 1 / 3, 2 / 3], atol=0.03)


def test_shards_add_model_labelled_objects_of_the_models_classes(tmp_path):
    write_dataset(tmp_path, 2)
    dataset = read_dataset(tmp_path, tmp_path / "set.json", ["disc", "wedge"])
    objects = Objects(
        image_indices=torch.tensor([0, 1, 2, 2]),
        boxes=torch.arange(16.0).reshape(4, 4),
        masks=torch.zeros(4, 8, 8, dtype=torch.uint8),
        class_indices=torch.tensor([1, 3, 3, 3]),  # a person and three cars
        sources=torch.tensor([Source.BOX_PROMPT, Source.VALIDATION] + [Source.BOX_PROMPT] * 2),
    )
    Shard(torch.zeros(3, 3, 16, 16, dtype=torch.uint8), objects).save(tmp_path / "0.safetensors")
    arguments = SceneReader(dataset), read_scenes(dataset)[0], 32, 2
    source = ChunkSource(*arguments, ["disc", "wedge", "car"], tmp_path)
    chunks = islice(source.iterate_chunks(np.random.default_rng(0)), 2)
    (chunk,) = [chunk for chunk in chunks if chunk.images.shape[-1] == 16]
    assert chunk.class_ids.tolist() == [2, 2] and chunk.image_indices.tolist() == [0, 0]
    assert chunk.boxes[:, 0].tolist() == [8, 12]
    with pytest.raises(MaskrtError, match="no shard with masks of this model's classes"):
        ChunkSource(*arguments, ["disc", "wedge"], tmp_path)


def test_onnx_module_matches_onnx_runtime(tmp_path):
    detector = import_darknet(**write_darknet(tmp_path), size=(64, 96)).graph("detector")
    generator = torch.Generator().manual_seed(0)
    inputs = {
        "image": torch.randint(256, (2, 3, 64, 96), dtype=torch.uint8, generator=generator),
        "kept_boxes": torch.tensor([[[0.1, 0.2, 0.7, 0.9]], [[0, 0, 0.5, 1]]]),
        "kept_classes": torch.tensor([[0], [3]], dtype=torch.int32),
    }
    for graph in onnx.load_from_string(detector), load_pretrained_head("portable")[0]:
        expected = CpuEngine(graph.SerializeToString())({k: v.numpy() for k, v in inputs.items()})
        for name, values in OnnxModule(graph, "cpu")(inputs).items():
            np.testing.assert_allclose(values, expected[name], rtol=1e-3, atol=2e-3)


def test_tuning_teaches_the_portable_head_another_labelling_convention(tmp_path):
    content = write_dataset(tmp_path, 20)
    for annotation in content["annotations"]:  # each mask is the whole box
        x, y, width, height = annotation["bbox"]
        annotation["segmentation"] = [[x, y, x + width, y, x + width, y + height, x, y + height]]
    bundle = import_darknet(**write_darknet(tmp_path), size=(96, 128))
    dataset = read_dataset(tmp_path, save_annotations(tmp_path, content), bundle.manifest.labels)
    result = fit_usd(bundle, dataset, UsdOptions(head="portable", epochs=1))
    assert result.validation_ious["fitted head"] > result.validation_ious["portable head"] + 0.1
    assert result.bundle.manifest.origins[-1].licence == "Apache-2.0"
    with pytest.raises(MaskrtError, match="atoms applies only to the box and cell heads"):
        UsdOptions(head="portable", atoms=16)


def test_trained_box_head_predicts_accurate_masks_in_the_runtime(tmp_path):
    write_dataset(tmp_path)
    bundle = import_darknet(**write_darknet(tmp_path), size=(96, 128))
    dataset = read_dataset(tmp_path, tmp_path / "set.json", bundle.manifest.labels)
    result = fit_usd(bundle, dataset, UsdOptions(width=8, dictionary="sparse", views=4, epochs=6))
    assert result.validation_ious["fitted head"] > 0.85 > result.validation_ious["filled box"] + 0.1
    assert b"/maskrt/" not in result.bundle.graph("head")  # no local paths

    # The seeded detector detects no real objects, so pass the ground-truth boxes to the head.
    pipeline = Model(result.bundle, "cpu").pipeline
    scenes = read_scenes(dataset)[0][:5]
    images = [dataset.read(scene.image_info) for scene in scenes]
    expected_boxes = Model(bundle, "cpu").pipeline.infer(images)["boxes"]
    np.testing.assert_allclose(pipeline.infer(images)["boxes"], expected_boxes, atol=1e-3)
    for image_info, scene, image in zip(dataset.image_infos, scenes, images, strict=False):
        target_masks = [
            encode_annotation_rle(annotation, image_info)
            for annotation in dataset.annotations[image_info.id]
        ]
        predicted_masks = pipeline.segment_boxes(image, scene.boxes, scene.class_ids).rle()
        assert import_mask_tools().iou(predicted_masks, target_masks, [0, 0]).diagonal().min() > 0.8


def test_fit_command_trains_cell_head(run_cli, tmp_path):
    write_dataset(tmp_path, 30)
    (tmp_path / "4.png").write_bytes(b"damaged")
    files = write_darknet(tmp_path)
    assert "maskrt fit" in run_cli(
        "export",
        *(f"--{k}={v}" for k, v in files.items()),
        "--size",
        "96x64",
        "-o",
        tmp_path / "boxes",
    )
    data = "--images", tmp_path, "--annotations", tmp_path / "set.json"
    options = (
        "--head",
        "cell",
        "--dictionary",
        "dct",
        "--atoms",
        9,
        "--epochs",
        2,
        "--cache-gb",
        1e-4,
    )
    output = run_cli("fit", tmp_path / "boxes", *data, *options, "-o", tmp_path / "masks")
    assert "4.png" in output and "Mask IoU on validation images" in output
    model = maskrt.load(tmp_path / "masks", conf=0.01)
    assert model.manifest.preprocessing.width == 96
    assert model.pipeline.dictionary.shape == (9, 64, 64)
    assert model(tmp_path / "0.png").masks.areas().max() > 0
    assert "already contains a bundle" in run_cli(
        "fit", tmp_path / "boxes", *data, "-o", tmp_path / "boxes", status=1
    )


def test_invalid_masks_are_skipped_and_counted(tmp_path):
    content = write_dataset(tmp_path, 6)
    invalid_fields = [
        {"iscrowd": 1},
        {"segmentation": []},
        {"segmentation": None},
        {"segmentation": [[1, 2, 3, 4]]},
        {"segmentation": [[0, 0, 1e12, 0, 5, 5]]},
        {"segmentation": {"size": [90, 120], "counts": [5, 99999]}},
        {"segmentation": {"size": [90, 120], "counts": "5ooo1"}},
        {"segmentation": {"size": [9, 12], "counts": [8, 100]}},
        {"segmentation": [[5, 5, 5, 5, 5, 5]]},
        {"bbox": [0, 0, 5, 5]},
    ]
    for annotation, fields in zip(content["annotations"], invalid_fields, strict=False):
        annotation.update(fields)
    scenes, skipped = read_scenes(
        read_dataset(tmp_path, save_annotations(tmp_path, content), ["disc", "wedge"])
    )
    assert skipped == {
        "crowd": 1,
        "missing or malformed": 7,
        "empty": 1,
        "inconsistent with bbox": 1,
    }
    assert [len(scene.boxes) for scene in scenes] == [2]


def test_cache_is_memory_mapped_and_respects_size_and_disk_limits(tmp_path, monkeypatch):
    dtype = np.dtype((np.void, 1000))
    cache = open_cache(tmp_path, dtype, requested_count=10**9, max_bytes=50_500)
    assert isinstance(cache, np.memmap) and len(cache) == 50 and not list(tmp_path.iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda directory: SimpleNamespace(free=10**9))
    with pytest.raises(MaskrtError, match=r"needs 3\.2 GB .* 1\.0 GB free"):
        open_cache(tmp_path, dtype, requested_count=10**9, max_bytes=3e9)
