import numpy as np
import onnx
import pytest

import maskrt
from maskrt import MaskrtError
from maskrt.export.importers.end_to_end import import_end_to_end
from support.networks import WEDGE_DICTIONARY, make_red_box_image, write_red_box_network


def test_exports_and_runs_with_its_own_flat_dictionary(run_cli, tmp_path):
    files = write_red_box_network(tmp_path)
    np.save(files["dictionary"], WEDGE_DICTIONARY.reshape(2, -1).astype(np.float64))
    run_cli(
        "export",
        "--onnx",
        files["network"],
        "--dictionary",
        files["dictionary"],
        "-o",
        tmp_path / "b",
    )
    result = maskrt.load(tmp_path / "b")(make_red_box_image(96, 128, (10, 20, 50, 61)))
    assert (result.labels, result.boxes.tolist()) == (["1"], [[10, 20, 50, 61]])
    assert result.masks.areas().tolist() == [40 * 41 // 2]


def test_mean_and_std_are_applied(tmp_path):
    dark_image = make_red_box_image(96, 128, (10, 20, 50, 60)) // 3
    for name, options, expected_count in (
        ("a", {}, 0),
        ("b", {"std": [0.5] * 3}, 1),
        ("c", {"mean": [0, 0.3, 0]}, 1),
    ):
        import_end_to_end(**write_red_box_network(tmp_path), **options).write(tmp_path / name)
        assert len(maskrt.load(tmp_path / name)(dark_image)) == expected_count


def test_fixed_batch_network_accepts_image_lists(tmp_path):
    files = write_red_box_network(tmp_path)
    model = onnx.load(files["network"])
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, files["network"])
    import_end_to_end(**files).write(tmp_path / "b")
    result = maskrt.load(tmp_path / "b", batch_size=4)(
        [make_red_box_image(96, 128, (1, 2, 30, 40))] * 3
    )
    assert [len(instances) for instances in result] == [1, 1, 1]


@pytest.mark.parametrize(
    ("file", "corrupt", "message"),
    [
        ("dictionary", lambda path: np.save(path, np.ones((5, 8, 8))), r"coefficients \(B, A, 5\)"),
        ("dictionary", lambda path: np.save(path, np.array([{}])), "not a .npy array"),
        ("network", lambda path: path.write_text("hello"), "as ONNX"),
    ],
)
def test_invalid_files_are_rejected(file, corrupt, message, tmp_path):
    files = write_red_box_network(tmp_path)
    corrupt(files[file])
    with pytest.raises(MaskrtError, match=message):
        import_end_to_end(**files)
