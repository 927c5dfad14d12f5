import configparser

import msgspec
import numpy as np
import pytest

from maskrt.export.deployment.deepstream import format_labels, get_max_mask_size
from maskrt.export.deployment.single_graph import GraphOptions, build_single_graph
from maskrt.runtime.bundle import Bundle
from support.deployment import open_client, open_session
from support.networks import make_grid_detector, make_grid_image
from support.segmenter import make_image, make_segmenter

# MrcnnRawDetection, in DeepStream's nvdsinfer_custombboxparser.cpp.
DETECTION = np.dtype([(name, "f4") for name in ("y1", "x1", "y2", "x2", "class_id", "score")])


def read_config(directory):
    config = configparser.ConfigParser(interpolation=None)
    config.read(directory / "config_infer_primary.txt")
    return config


def test_the_outputs_have_the_layout_that_the_parser_reads(run_cli, tmp_path):
    bundle = make_grid_detector()
    bundle.write(tmp_path / "bundle")
    directory = tmp_path / "out"
    run_cli(
        "export",
        tmp_path / "bundle",
        "--deepstream",
        directory,
        "--max-instances=6",
        "--mask-size=32",
    )
    properties = read_config(directory)["property"]
    assert (directory / properties["labelfile-path"]).read_text() == "even\nodd\n"
    assert properties["maintain-aspect-ratio"] == "0"

    client = open_client(build_single_graph(bundle, GraphOptions(max_instances=6, mask_size=32)))
    batch = np.stack([client.resize(make_grid_image(count, seed=2)) for count in (5, 0)])
    counts, boxes, scores, class_ids, masks = client.session.run(None, {"image": batch})
    assert counts.tolist() == [5, 0] and set(class_ids[0, :5]) == {0, 1}
    detections, class_masks = open_session(directory / properties["onnx-file"]).run(
        ["generate_detections", "mask_fcn_logits/BiasAdd"], {"image": batch.astype(np.float32)}
    )
    class_count = properties.getint("num-detected-classes")
    assert class_masks.shape == (2, 6, class_count, 32, 32) and class_masks.dtype == np.float32
    for image in range(2):
        planes = class_masks[image].reshape(-1, 32, 32)
        for index, row in enumerate(np.frombuffer(detections[image], DETECTION)):
            assert [row[name] for name in ("x1", "y1", "x2", "y2")] == boxes[image, index].tolist()
            assert (row["class_id"], row["score"]) == (
                class_ids[image, index],
                scores[image, index],
            )
            plane = planes[index * class_count + int(row["class_id"])]
            np.testing.assert_array_equal(plane, masks[image, index])


@pytest.mark.parametrize(("anchor", "symmetric"), [("centre", "1"), ("top_left", "0")])
def test_overwrite_removes_only_stale_engines(anchor, symmetric, run_cli, tmp_path):
    bundle = make_grid_detector(letterbox=True)
    preprocessing = msgspec.structs.replace(bundle.manifest.preprocessing, anchor=anchor)
    manifest = msgspec.structs.replace(bundle.manifest, preprocessing=preprocessing, conf=0.4)
    Bundle(manifest, bundle.files).write(tmp_path / "bundle")
    engine, notes = tmp_path / "model.onnx_b4_gpu0_fp32.engine", tmp_path / "notes.txt"
    for path in engine, notes:
        path.write_text("earlier")
    arguments = "export", tmp_path / "bundle", "--deepstream", tmp_path, "--max-instances", 2
    assert "pass --overwrite" in run_cli(*arguments, status=1)
    run_cli(*arguments, "--overwrite")
    assert notes.exists() and not engine.exists()
    config = read_config(tmp_path)
    assert config["property"]["maintain-aspect-ratio"] == "1"
    assert config["property"]["symmetric-padding"] == symmetric
    assert config["class-attrs-all"]["pre-cluster-threshold"] == "0.4"


def test_black_padding_gives_the_results_of_the_networks_own(run_cli, tmp_path):
    bundle = make_segmenter("prototypes", letterbox=True, pad_value=114)
    bundle.write(tmp_path / "bundle")
    run_cli("export", tmp_path / "bundle", "--deepstream", tmp_path, "--max-instances", 4)
    client = open_client(build_single_graph(bundle, GraphOptions(max_instances=4)))
    image = make_image(90, 200)
    (expected,) = client.session.run(["masks"], {"image": client.resize(image)[None]})
    client.rule["pad_value"] = 0
    batch = client.resize(image)[None].astype(np.float32)
    _, actual = open_session(tmp_path / "model.onnx").run(None, {"image": batch})
    np.testing.assert_allclose(actual[:, :, 0], expected, atol=1e-5)


def test_fewer_rows_and_classes_allow_larger_masks():
    cases = (300, 80), (100, 80), (16, 80), (100, 5)
    assert [get_max_mask_size(*case) for case in cases] == [32, 32, 80, 128]


def test_every_label_keeps_its_line():
    assert format_labels(["a;b", "", "c\r\nd", "猫 #1"]) == "a,b\n1\nc d\n猫 #1\n"
