"""Darknet files with formatting variations, invalid values and corruption."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maskrt import MaskrtError
from maskrt.export.bundling.validation import validate_bundle
from maskrt.export.importers.darknet import import_darknet
from maskrt.export.importers.darknet.layers import read_network
from maskrt.export.importers.darknet.weights import fold_weights
from support.darknet import SMALL_CFG, generate_weights, write_darknet

WEIGHTS = generate_weights(SMALL_CFG)

FORMATTERS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "comment lines": lambda text: "# größe\n" + text + "# the end\n",
    "trailing comments": lambda text: text.replace("\n", "  # a note\n"),
    "spaces": lambda text: "  " + text.replace("=", " =\t").replace("\n", " \n  "),
    "blank last lines": lambda text: text + "\n \n\n",
    "no last newline": lambda text: text.rstrip(),
}


def write_and_import(directory, cfg=SMALL_CFG, weights=WEIGHTS, size=None, **names):
    return import_darknet(**write_darknet(directory, cfg, weights=weights, **names), size=size)


@pytest.mark.parametrize("formatting", FORMATTERS)
def test_text_formatting_does_not_change_the_bundle(formatting, tmp_path):
    reformat = FORMATTERS[formatting]
    bundle = write_and_import(
        tmp_path, reformat(SMALL_CFG), names=reformat("traffic light\nbolt #4\n")
    )
    assert bundle.files == write_and_import(tmp_path).files
    assert bundle.manifest.labels == ("traffic light", "bolt #4")


def test_both_weights_headers_give_the_same_bundle(tmp_path):
    old = generate_weights(SMALL_CFG, version=(0, 1, 0))
    assert len(old) == len(WEIGHTS) - 4
    assert write_and_import(tmp_path, weights=old).files == write_and_import(tmp_path).files


@pytest.mark.parametrize("weights", [WEIGHTS[:-4], WEIGHTS[:100], WEIGHTS + bytes(4)], ids=len)
def test_wrong_weights_length_reports_both_sizes(weights, tmp_path):
    with pytest.raises(
        MaskrtError, match=f"has {len(weights)} bytes, but the cfg needs {len(WEIGHTS)}"
    ):
        write_and_import(tmp_path, weights=weights)


def test_nan_weights_report_the_layer(tmp_path):
    with pytest.raises(MaskrtError, match=r"NaN.* layer 4"):
        write_and_import(tmp_path, weights=WEIGHTS[:-4] + np.float32("nan").tobytes())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[maxpool]", "[reorg]", r"line 14: the layer \[reorg\]"),
        ("activation=mish", "activation=gelu", "line 23: activation=gelu"),
        ("activation=mish", "antialiasing=1", "line 23: `antialiasing=1`"),
        ("activation=mish", "activaton=mish", "line 23: `activaton=mish`"),
        ("activation=mish", "size=5", "line 21: size is 3 here and 5 on line 23"),
        ("channels=3", "channels=3\nletterbox=1", "line 5: `letterbox=1`"),
        ("filters=32", "filters=3x", "line 27: filters must be integers"),
        ("filters=32", "filters 32", "line 27: expected"),
        ("classes=2", "classes=3", "line 38: 3 classes and 2 anchors need filters=16"),
        ("mask=0,1", "mask=0,2", "line 39: mask must"),
        ("[maxpool]", "[route]\nlayers=5\n[maxpool]", "line 15: layers must refer to earlier"),
        ("[maxpool]", "[upsample]\nstride=9999\n[maxpool]", "line 14: .* over 4096"),
        ("width=64", "width=99999", "1 to 4096"),
        ("[net]", "[yolo]", r"does not start with \[net\]"),
    ],
)
def test_invalid_cfg_reports_the_line_number(old, new, message, tmp_path):
    with pytest.raises(MaskrtError, match=message):
        write_and_import(tmp_path, SMALL_CFG.replace(old, new))


def test_keys_without_effect_are_accepted(tmp_path):
    cfg = SMALL_CFG.replace("activation=mish", "activation=mish\nxnor=0\nstopbackward=1\nsize=3")
    assert write_and_import(tmp_path, cfg).files == write_and_import(tmp_path).files


def test_incompatible_input_size_is_rejected(tmp_path):
    cfg = SMALL_CFG.replace(
        "[maxpool]", "[maxpool]\nstride=2\n[upsample]\n[shortcut]\nfrom=0\n[maxpool]"
    )
    with pytest.raises(MaskrtError, match=r"at an input of 64x66.*multiple"):
        write_and_import(tmp_path, cfg, size=(66, 64))


def test_wrong_name_count_reports_both_counts(tmp_path):
    with pytest.raises(MaskrtError, match="has 3 names, but the network has 2 classes"):
        write_and_import(tmp_path, names="a\nb\nc\n")


def test_validation_rejects_scores_without_sigmoid(tmp_path):
    with pytest.raises(MaskrtError, match="activation=logistic"):
        validate_bundle(write_and_import(tmp_path, SMALL_CFG + "new_coords=1\n"))


@settings(max_examples=300)
@given(
    line=st.integers(0, SMALL_CFG.count("\n") - 1),
    value=st.text(max_size=5) | st.sampled_from(["0", "-1", "7", "1e9", "nan", "1,2", "9" * 400]),
)
def test_fuzzed_cfg_is_valid_or_rejected(line, value, tmp_path):
    lines = SMALL_CFG.splitlines()
    lines[line] = "".join(lines[line].partition("=")[:2]) + value
    (tmp_path / "net.cfg").write_text("\n".join(lines), "utf-8")
    with contextlib.suppress(MaskrtError):
        network = read_network(tmp_path / "net.cfg")
        assert network.yolo_layers and all(min(layer.shape) > 0 for layer in network.layers)


@settings(max_examples=100)
@given(
    offset=st.integers(0, 19) | st.integers(0, len(WEIGHTS)),
    removed_count=st.integers(0, 4),
    inserted=st.binary(max_size=4),
)
def test_fuzzed_weights_are_finite_and_complete_or_rejected(
    offset, removed_count, inserted, tmp_path
):
    network = read_network(write_darknet(tmp_path, weights=b"")["cfg"])
    with contextlib.suppress(MaskrtError):
        folded = fold_weights(
            network, WEIGHTS[:offset] + inserted + WEIGHTS[offset + removed_count :], "net.weights"
        )
        assert len(folded) == 4 and all(
            np.isfinite(array).all() for arrays in folded.values() for array in arrays
        )
        assert len(inserted) - len(WEIGHTS[offset : offset + removed_count]) in (
            0,
            -4,
        )  # old headers have 16 bytes
