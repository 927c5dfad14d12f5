import json
from dataclasses import replace

import msgspec
import numpy as np
import onnx
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import maskrt
from maskrt.benchmarks import cold_start, harness
from maskrt.core import tracing
from maskrt.kernels.cpu import resize as cpu_resize
from maskrt.runtime.engines.onnx_runtime import CpuEngine
from maskrt.runtime.pipelines import usd
from support import fake_cupy
from support.discs import save_annotations
from support.fake_gpu import provide_engine
from support.networks import make_colour_mdnn, make_red_box_image
from support.stages import build_staged_detector

FAST_OPTIONS = {"device": "cpu", "runs": 5, "warmup": 0, "cold_start": False, "threads": 1}


@pytest.fixture
def fake_clock(monkeypatch):
    """Advance a fake clock by 2 ms per resize, 4 per NMS, 1 per Cast and 10 per convolution."""
    delays_ms = []
    original_init = CpuEngine.__init__
    original_call = CpuEngine.__call__
    for module in (tracing, harness):
        monkeypatch.setattr(module, "perf_counter", lambda: sum(delays_ms) / 1000)

    def add_delay(function, ms):
        return lambda *arguments: delays_ms.append(ms(*arguments)) or function(*arguments)

    def init_with_delay(self, graph, *arguments, **keywords):
        nodes = onnx.load_from_string(graph).graph.node
        self.ms = sum({"Conv": 10, "Cast": 1}.get(node.op_type, 0) for node in nodes)
        original_init(self, graph, *arguments, **keywords)

    monkeypatch.setattr(CpuEngine, "__init__", init_with_delay)
    monkeypatch.setattr(
        CpuEngine,
        "__call__",
        add_delay(original_call, lambda e, x: e.ms * len(next(iter(x.values())))),
    )
    monkeypatch.setattr(
        cpu_resize, "resize_image", add_delay(cpu_resize.resize_image, lambda *_: 2)
    )
    suppress = add_delay(usd.suppress_candidates, lambda boxes, *_: 4 * len(boxes))
    monkeypatch.setattr(usd, "suppress_candidates", suppress)


@pytest.fixture
def write_detector(tmp_path):
    def write_bundle(**end_overrides):
        bundle = build_staged_detector(tmp_path)
        stage_ends = {k: v for k, v in (bundle.manifest.stage_ends | end_overrides).items() if v}
        manifest = msgspec.structs.replace(bundle.manifest, stage_ends=stage_ends)
        replace(bundle, manifest=manifest).write(tmp_path / "bundle")
        return tmp_path / "bundle"

    return write_bundle


@pytest.mark.parametrize("batch", [1, 3])
def test_known_delays_give_expected_metrics(fake_clock, write_detector, batch):
    run = maskrt.bench(write_detector(), batch_size=batch, **FAST_OPTIONS)
    stages = {"pre": 3, "backbone": 30, "neck": 20, "head": 20, "post": 4}
    assert run.stages_ms == pytest.approx(stages) and run.parts_ms["post/nms"] == pytest.approx(4)
    assert (run.total_ms, run.stage_gap, run.noise) == pytest.approx((77, 0, 0), abs=1e-6)
    assert (run.e_index, run.e_index_legacy) == pytest.approx((30 / 77, 30 / 74))
    assert (run.latency_ms.p99, run.throughput) == pytest.approx((77 * batch, 1000 / 77))
    assert run.ap is None and run.workload.conf == 0.25


@pytest.mark.parametrize(
    ("end_overrides", "stages", "e_index"),
    [
        ({"neck": None}, {"pre": 3, "backbone": 30, "neck+head": 40}, 30 / 77),
        ({"neck": ("gone",)}, {"pre": 3, "backbone": 30, "neck+head": 40}, 30 / 77),
        ({"backbone": None}, {"pre": 3, "backbone+neck": 50, "head": 20}, None),
        ({"pre": None}, {"pre+backbone": 33, "neck": 20, "head": 20}, None),
    ],
)
def test_stages_without_a_boundary_are_merged(
    fake_clock, write_detector, end_overrides, stages, e_index
):
    run = maskrt.bench(write_detector(**end_overrides), **FAST_OPTIONS)
    expected = dict.fromkeys(tracing.STAGES) | stages | {"post": 4}
    assert run.stages_ms == pytest.approx(expected) and run.e_index == pytest.approx(e_index)


def test_ap_matches_pycocotools_at_the_timed_threshold(red_box_bundle, tmp_path):
    rng = np.random.default_rng(0)
    content = {"images": [], "annotations": []}
    content["categories"] = [{"id": 1, "name": "wedge"}, {"id": 0, "name": "decoy"}]
    for index in range(1, 9):
        Image.fromarray(make_red_box_image(96, 128, (10, 20, 90, 90))).save(
            tmp_path / f"{index}.png"
        )
        polygon = np.array([10, 20, 90, 90, 10, 90]) + rng.uniform(-7, 5, 6)
        content["images"].append(
            {"id": index, "file_name": f"{index}.png", "width": 128, "height": 96}
        )
        content["annotations"].append(
            {"id": index, "image_id": index, "category_id": 1, "bbox": [10, 20, 80, 70]}
            | {"segmentation": [polygon.tolist()], "area": 2800, "iscrowd": 0}
        )
    # Declare the whole network as the backbone.
    bundle = maskrt.api.open_bundle(red_box_bundle)
    end_overrides = bundle.manifest.stage_ends | {"backbone": ("boxes", "scores", "coefficients")}
    manifest = msgspec.structs.replace(bundle.manifest, stage_ends=end_overrides)
    replace(bundle, manifest=manifest).write(tmp_path / ".bundle")
    run = maskrt.bench(
        tmp_path / ".bundle", tmp_path, save_annotations(tmp_path, content), **FAST_OPTIONS
    )

    ground_truth = COCO(tmp_path / "set.json")
    model = maskrt.load(red_box_bundle, "cpu", conf=0.005)
    results = [
        {
            "image_id": i,
            "category_id": record["class_id"],
            "score": record["score"],
            "segmentation": record["mask"],
        }
        for i in ground_truth.imgs
        for record in model(tmp_path / f"{i}.png").records()
    ]
    reference = COCOeval(ground_truth, ground_truth.loadRes(results), "segm")
    reference.evaluate(), reference.accumulate(), reference.summarize()
    assert 0.2 < run.ap < 0.9 and run.ap == pytest.approx(reference.stats[0], abs=1e-9)
    assert run.instances == 2 and run.workload.conf == 0.005  # the decoy scores 0.1
    assert (run.ap_e, run.ap_e_legacy) == (run.ap * run.e_index, run.ap * run.e_index_legacy)


def test_mdnn_reports_sub_spans_and_region_ap(tmp_path):
    make_colour_mdnn().write(tmp_path / "bundle")
    image = make_red_box_image(96, 96, (5, 9, 40, 80))
    labels = np.zeros((96, 96), np.uint8)
    image[20:70, 55:90] = (0, 255, 0)
    labels[9:80, 5:40] = 1
    labels[20:70, 55:90] = 2
    for directory, pixels in (("images", image), ("masks", labels)):
        (tmp_path / directory).mkdir()
        Image.fromarray(pixels).save(tmp_path / directory / "a.png")
    run = maskrt.bench(*(tmp_path / name for name in ("bundle", "images", "masks")), **FAST_OPTIONS)
    parts = "crf slic means affinity eigenvectors kmeans decoding".split()
    assert list(run.parts_ms) == [f"post/{part}" for part in parts]
    assert run.ap_kind == "AP^r at 0.5" and run.ap > 0.95 and run.ap_e is None


def test_a_gpu_reports_its_transfers_and_memory(gpu, red_box_bundle, monkeypatch):
    provide_engine("onnxruntime", gpu, monkeypatch)
    if gpu.xp is fake_cupy:
        memory_readings = iter([(9e6, 1e7), (4e6, 1e7)])
        monkeypatch.setattr(
            gpu.xp.cuda.runtime, "memGetInfo", memory_readings.__next__, raising=False
        )

    def measure_in_process(bundle, device, settings, batch):  # the fakes exist only in this process
        return cold_start.measure_cold_start(
            bundle, device, settings, cold_start.serialize_batch(batch)
        )

    monkeypatch.setattr(harness, "measure_in_subprocess", measure_in_process)
    options = {"device": "cuda", "cold_start": True, "frame_size": (40, 50), "max_instances": 2}
    run = maskrt.bench(red_box_bundle, **FAST_OPTIONS | options)
    assert run.parts_ms["upload"] > 0 and run.parts_ms["download"] > 0 and "gpu" in run.machine
    assert run.gpu_memory_mb == 5 or (gpu.xp is not fake_cupy and run.gpu_memory_mb >= 0)


def test_cold_start_and_memory_are_measured_in_a_subprocess(
    run_cli, red_box_bundle, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "numpy.py").write_text("raise SystemExit('a file of the user was run')")
    parent_allocation = np.ones(10**9, np.uint8)
    run_cli("bench", "-m", red_box_bundle, "--runs", 5, "--json", "run.json")
    del parent_allocation
    metrics = json.loads((tmp_path / "run.json").read_text())
    total, *parts = metrics["cold_start_ms"].values()
    assert total == pytest.approx(sum(parts)) and min(parts) > metrics["total_ms"] / 100
    assert 50 < metrics["peak_memory_mb"] < 1000


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"runs": 2}, "runs must be"),
        ({"warmup": -1}, "warmup must be"),
        ({"annotations": "a.json"}, "--images"),
        ({"mapping": {"a": "b"}}, "--annotations"),
        ({"images": "nowhere"}, "nowhere"),
        ({"images": ".", "annotations": "a.json", "frame_size": (9, 9)}, "same frames"),
        ({"frame_size": (20_000, 20_000)}, "limit"),
        ({"frame_size": (-4, -4)}, "frame_size"),
        ({"batch_size": 0}, "batch_size"),
        ({"model": object()}, "Tracer"),
    ],
)
def test_invalid_arguments_raise_errors(red_box_bundle, arguments, expected_message):
    with pytest.raises(maskrt.MaskrtError, match=expected_message):
        maskrt.bench(**{"model": red_box_bundle} | FAST_OPTIONS | arguments)
