"""Each exporter's output contract gives the same two objects, from generated graphs."""

import json

import numpy as np
import onnx
import pytest
from scipy.special import logit

from maskrt import MaskrtError
from maskrt.export.graph.builder import Builder, make_value_info
from maskrt.export.importers.onnx_detector import import_detector
from maskrt.runtime.model import Model
from support.generated_models import (
    BOXES,
    CLASS_COUNT,
    CLASS_IDS,
    COEFFICIENTS,
    SCORES,
    SIZE,
    add_constant_outputs,
    convert_to_cxcywh,
    make_candidates,
    make_cells,
    make_expected_masks,
    make_prototypes,
    run_onnx,
    write_constant_model,
    write_model,
    write_yolox,
)

IMAGE = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8)
NAMES = "cat", "dog", "owl"
BOX_SCALE = np.array(SIZE[::-1] * 2)


def assert_finds_both_objects(bundle, has_masks):
    instances = Model(bundle, "cpu")(IMAGE)
    assert instances.class_ids.tolist() == CLASS_IDS.tolist()
    np.testing.assert_allclose(instances.boxes, BOXES, atol=1e-3)
    np.testing.assert_allclose(instances.scores, SCORES, atol=1e-3)
    assert bundle.manifest.is_segmenter == has_masks
    if has_masks:
        np.testing.assert_array_equal(instances.masks.dense(), make_expected_masks())


def make_yolo_rows(kind):
    """Return the output's columns without the coefficients, and the coefficients."""
    boxes, scores, coefficients = make_candidates(3 if kind == "yolov5" else 1)
    if kind == "yolov5":
        objectness = np.sqrt(scores.max(1, keepdims=True))
        return np.hstack([convert_to_cxcywh(boxes), objectness, scores / objectness]), coefficients
    if kind == "yolov8":
        return np.hstack([convert_to_cxcywh(boxes), scores]), coefficients
    if kind == "dense":
        return np.c_[boxes, scores.max(1), scores.argmax(1)], coefficients
    # The rows after YOLO26's two detections have corners in any order.
    rng = np.random.default_rng(0)
    background = np.c_[rng.uniform(0, 96, (98, 4)), np.full(98, 0.001), np.ones(98)]
    return (
        np.vstack([np.c_[BOXES, SCORES, CLASS_IDS], background]),
        np.vstack([COEFFICIENTS, rng.normal(size=(98, 3))]),
    )


@pytest.mark.parametrize("has_masks", [False, True])
@pytest.mark.parametrize("kind", ["yolov5", "yolov8", "yolo26", "dense"])
def test_yolo_outputs(kind, has_masks, tmp_path):
    rows, coefficients = make_yolo_rows(kind)
    rows = np.hstack([rows, coefficients]) if has_masks else rows
    arrays = {"output0": rows.T if kind == "yolov8" else rows}
    if has_masks:
        arrays["output1"] = make_prototypes()
    bundle = import_detector(write_constant_model(tmp_path / "net.onnx", arrays), NAMES)
    assert_finds_both_objects(bundle, has_masks)
    preprocessing = bundle.manifest.preprocessing
    assert (preprocessing.pad_value, preprocessing.rounding) == (114, "nearest")
    assert preprocessing.stride is None  # it runs at any size, but its boxes are for one
    assert bundle.manifest.nms == (kind != "yolo26")


def test_yolov7_needs_its_grid_output(tmp_path):
    levels = {f"level{s}": np.ones((3, SIZE[0] // s, SIZE[1] // s, 8)) for s in (8, 16, 32)}
    path = write_constant_model(
        tmp_path / "a.onnx", {"output": make_yolo_rows("yolov5")[0]} | levels
    )
    assert_finds_both_objects(import_detector(path), has_masks=False)
    with pytest.raises(MaskrtError, match="for YOLOv7 is --grid"):
        import_detector(write_constant_model(path, levels))


def add_ultralytics_candidates(op, duplicate_count):
    """Return the (1, 4 + C + M, A) tensor's boxes, scores and coefficients, as (1, A, n)."""
    parts = make_candidates(duplicate_count=duplicate_count)
    arrays = {name: values.T for name, values in zip("abc", parts, strict=True)}
    add_constant_outputs(op, arrays | {"output1": make_prototypes()})
    rows = op("Transpose", op("Concat", *arrays, axis=1), perm=[0, 2, 1])
    return [op("Slice", rows, [a], [b], [2]) for a, b in ((0, 4), (4, 7), (7, 10))]


def add_selected_rows(op, boxes, scores, class_ids, coefficients, indices):
    boxes, coefficients = (op("Gather", x, indices, axis=1) for x in (boxes, coefficients))
    columns = op("Reshape", scores, [1, -1, 1]), op("Reshape", class_ids, [1, -1, 1])
    class_column = op("Cast", columns[1], to=onnx.TensorProto.FLOAT)
    op("Concat", boxes, columns[0], class_column, coefficients, axis=2, out="output0")


def test_nms_in_the_head_is_replaced(tmp_path):
    op = Builder("net")
    boxes, scores, coefficients = add_ultralytics_candidates(op, duplicate_count=3)
    kept = op(
        "NonMaxSuppression", boxes, op("Transpose", scores, perm=[0, 2, 1]), [1], [0.5], [0.9]
    )
    class_ids, indices = (op("Gather", kept, column, axis=1) for column in (1, 2))
    best_scores = op("Gather", op("ReduceMax", scores, axes=[2]), indices, axis=1)
    add_selected_rows(op, boxes, best_scores, class_ids, coefficients, indices)
    bundle = import_detector(write_model(tmp_path / "net.onnx", op, ["output0", "output1"]))
    assert_finds_both_objects(bundle, has_masks=True)  # the graph's threshold drops the second
    assert b"NonMaxSuppression" not in bundle.graph("detector")


@pytest.mark.parametrize("score_gain", [1.0, 0.999])
def test_top_k_is_removed_only_if_it_selects_by_score(score_gain, tmp_path):
    op = Builder("net")
    boxes, scores, coefficients = add_ultralytics_candidates(op, duplicate_count=0)
    op("TopK", op("Flatten", op("Mul", scores, score_gain)), [20], out="top_scores")
    op.nodes[-1].output.append("top_indices")
    pairs = op("Reshape", "top_indices", [-1])
    class_ids, indices = op("Mod", pairs, CLASS_COUNT), op("Div", pairs, CLASS_COUNT)
    add_selected_rows(op, boxes, "top_scores", class_ids, coefficients, indices)
    bundle = import_detector(write_model(tmp_path / "net.onnx", op, ["output0", "output1"]))
    assert_finds_both_objects(bundle, has_masks=True)
    assert (b"TopK" in bundle.graph("detector")) == (score_gain != 1)
    assert not bundle.manifest.nms and len(bundle.manifest.labels) == CLASS_COUNT


def test_official_rtdetr_gets_its_target_size(tmp_path):
    op = Builder("net")
    rows = make_yolo_rows("yolo26")[0]
    arrays = {
        "labels": rows[:, 5].astype(int),
        "unit": rows[:, :4] / BOX_SCALE,
        "scores": rows[:, 4],
    }
    add_constant_outputs(op, arrays)
    scale = op("Cast", op("Tile", "orig_target_sizes", [1, 2]), to=onnx.TensorProto.FLOAT)
    op("Mul", "unit", scale, out="boxes")
    sizes = make_value_info("orig_target_sizes", np.int64, [1, 2])
    path = write_model(tmp_path / "net.onnx", op, ["labels", "boxes", "scores"], inputs=[sizes])
    bundle = import_detector(path, NAMES)
    assert_finds_both_objects(bundle, has_masks=False)
    assert not bundle.manifest.preprocessing.letterbox and not bundle.manifest.nms


def make_query_outputs(logit_count=CLASS_COUNT + 1):
    rng = np.random.default_rng(0)
    boxes, logits = rng.uniform(-0.05, 1.1, (50, 4)), rng.normal(-6, 0.5, (50, logit_count))
    masks = rng.normal(size=(50, *make_prototypes().shape[1:]))
    boxes[[7, 3]], logits[[7, 3], CLASS_IDS] = convert_to_cxcywh(BOXES) / BOX_SCALE, logit(SCORES)
    masks[[7, 3]] = np.tensordot(COEFFICIENTS, make_prototypes(), 1)
    return {"dets": boxes, "labels": logits, "masks": masks}


@pytest.mark.parametrize("has_masks", [False, True])
def test_rfdetr_outputs(has_masks, tmp_path):
    arrays = dict(list(make_query_outputs().items())[: 2 + has_masks])
    bundle = import_detector(write_constant_model(tmp_path / "net.onnx", arrays), NAMES)
    assert_finds_both_objects(bundle, has_masks)
    assert bundle.manifest.labels == (*NAMES, "3") and bundle.manifest.conf is None


def test_rfdetr_names_come_from_metadata_or_follow_coco_ids(tmp_path):
    fields = {"task": "segment", "means": [0.5] * 3, "stds": [0.5] * 3}
    metadata = {"rfdetr_inference": json.dumps(fields | {"class_id_to_name": {"2": "bicycle"}})}
    path = write_constant_model(tmp_path / "net.onnx", make_query_outputs(91), metadata=metadata)
    assert import_detector(path).manifest.labels[:4] == ("0", "1", "bicycle", "3")
    labels = import_detector(path, [f"name{index}" for index in range(80)]).manifest.labels
    assert (labels[1], labels[12], labels[13], labels[90]) == ("name0", "12", "name11", "name79")
    with pytest.raises(MaskrtError, match="has 3 names, but the network has 91"):
        import_detector(path, NAMES)


def test_softmax_detector_has_a_higher_default_threshold(tmp_path):
    boxes, logits, _ = make_query_outputs().values()
    logits[:] = [-30, -30, -30, 0]
    logits[[7, 3, 20], [*CLASS_IDS, 1]] = logit([*SCORES, 0.5])
    path = write_constant_model(tmp_path / "net.onnx", {"logits": logits + 5, "pred_boxes": boxes})
    assert_finds_both_objects(import_detector(path), has_masks=False)


@pytest.mark.parametrize(("task", "kind"), [("pose", "a pose"), ("obb", "an oriented-box")])
def test_other_tasks_are_refused_by_name(task, kind, tmp_path):
    arrays = {"output0": make_yolo_rows("yolov8")[0].T}
    with pytest.raises(MaskrtError, match=f"is {kind} model"):
        import_detector(write_constant_model(tmp_path / "a.onnx", arrays, metadata={"task": task}))


def compute_yolox_reference(path, image):
    """YOLOX's own pre- and post-processing, for an image that fills the network's input."""
    (rows,) = run_onnx(path, images=image[None, ..., ::-1].transpose(0, 3, 1, 2).astype("f"))[0]
    cells = make_cells(image.shape[:2])
    centres, sides = (
        (rows[:, :2] + cells[:, :2]) * cells[:, 2:],
        np.exp(rows[:, 2:4]) * cells[:, 2:],
    )
    return np.hstack([centres - sides / 2, centres + sides / 2]), (rows[:, 5:] * rows[:, 4:5]).T


def test_yolox_runs_at_the_aspect_ratio_on_top_left_padding(tmp_path):
    bundle = import_detector(write_yolox(tmp_path / "net.onnx"))
    assert bundle.manifest.preprocessing.stride == 32 and bundle.manifest.supports_batches
    assert onnx.load_from_string(bundle.graph("detector")).opset_import[0].version == 13  # for INT8
    padded = np.full((64, SIZE[1], 3), 114, np.uint8)
    padded[:50] = IMAGE[:50]
    boxes, scores = compute_yolox_reference(write_yolox(tmp_path / "wide.onnx", (64, 128)), padded)
    outputs = Model(bundle, "cpu").pipeline.detect([IMAGE[:50]]).maps
    np.testing.assert_allclose(outputs["boxes"][0], boxes, atol=1e-2)
    np.testing.assert_allclose(outputs["scores"][0], scores, atol=1e-4)


def test_only_a_size_independent_graph_takes_another_size(tmp_path):
    bundle = import_detector(write_yolox(tmp_path / "net.onnx"), size=(128, 160))
    image = np.tile(IMAGE, (2, 2, 1))[:128, :160]
    boxes, _ = compute_yolox_reference(write_yolox(tmp_path / "large.onnx", (128, 160)), image)
    actual = Model(bundle, "cpu").pipeline.infer([image])["boxes"][0]
    np.testing.assert_allclose(actual, boxes, atol=1e-2)
    path = write_constant_model(tmp_path / "net.onnx", {"output0": make_yolo_rows("yolov8")[0].T})
    with pytest.raises(MaskrtError, match="128x96 only"):
        import_detector(path, size=(128, 160))


def test_yolox_with_its_own_decoding(tmp_path):
    bundle = import_detector(write_yolox(tmp_path / "net.onnx", is_decoded=True))
    boxes, scores = compute_yolox_reference(write_yolox(tmp_path / "raw.onnx"), IMAGE)
    outputs = Model(bundle, "cpu").pipeline.infer([IMAGE])
    np.testing.assert_allclose(outputs["boxes"][0], boxes, atol=1e-2)
    np.testing.assert_allclose(outputs["scores"][0], scores, atol=1e-4)
    assert bundle.manifest.preprocessing.stride is None  # its grid is a constant


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_fp16_model_with_unsorted_nodes(keep_io_types, tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = onnx.shape_inference.infer_shapes(onnx.load(path := write_yolox(tmp_path / "a.onnx")))
    model = convert_float_to_float16(model, keep_io_types=keep_io_types)
    nodes = list(onnx.GraphProto(node=model.graph.node).node)
    del model.graph.node[:]
    model.graph.node.extend(nodes[i] for i in np.random.default_rng(0).permutation(len(nodes)))
    onnx.save(model, tmp_path / "half.onnx")
    bundle = import_detector(tmp_path / "half.onnx")
    onnx.checker.check_model(bundle.graph("detector"), full_check=True)
    scores = Model(bundle, "cpu").pipeline.infer([IMAGE])["scores"][0]
    np.testing.assert_allclose(scores, compute_yolox_reference(path, IMAGE)[1], atol=5e-3)
