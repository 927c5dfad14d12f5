from collections import Counter

import numpy as np
import onnx
import pytest

import maskrt
from maskrt import MaskrtError
from maskrt.benchmarks.graph_partition import assign_stages
from maskrt.export.graph.attach_head import detach_head
from maskrt.export.graph.traversal import map_producers
from maskrt.export.presets.dinov2 import TAPPED_LAYERS
from maskrt.media.images import read_image, sample_photos
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.engines.onnx_runtime import CpuEngine
from support.dinov2 import SIDE, WIDTH, make_narrow_dinov2
from support.engines import assert_builds_in_every_precision

torch = pytest.importorskip("torch")
import safetensors.torch

from maskrt.export.networks.blocks import SqueezeExcite
from maskrt.export.networks.checkpoints import load_dfcn, load_dsn
from maskrt.export.networks.paper import DFCN, DSN, normalize_image
from support.paper_networks import make_networks_shallow


def calibrate_batch_norm(network):
    """Estimate the batch norm statistics, so that activations do not vanish in eval mode."""
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None  # a cumulative average needs no warm-up passes
    with torch.no_grad():
        for _ in range(6):
            network(torch.randn(2, 3, 64, 64))
    return network.eval()


def preprocess_image(image, side):
    return torch.nn.functional.interpolate(
        normalize_image(torch.from_numpy(image)), side, mode="bilinear"
    )


def test_network_architectures_match_the_paper():
    dsn = DSN()
    dfcn = DFCN()
    assert sum(isinstance(module, SqueezeExcite) for module in dsn.modules()) == 7
    densenet_parameter_count = sum(
        p.numel()
        for name, p in dsn.named_parameters()
        if not name.startswith(("features.se", "count"))
    )
    assert densenet_parameter_count == 20_013_928  # DenseNet-201's published count
    assert (
        sum(isinstance(m, torch.nn.Conv2d | torch.nn.ConvTranspose2d) for m in dfcn.modules())
        == 103
    )
    with torch.no_grad():
        image = torch.zeros(1, 3, 37, 37)
        assert dsn.eval()(image).shape == (1, 4)
        assert [x.shape[1:] for x in dfcn.eval()(image)] == [(2, 37, 37), (256, 37, 37)]


@pytest.mark.slow
def test_exported_checkpoints_match_pytorch_segment_and_build(run_cli, tmp_path, monkeypatch):
    make_networks_shallow(monkeypatch)
    torch.manual_seed(0)
    dsn = calibrate_batch_norm(DSN())
    dfcn = calibrate_batch_norm(DFCN())
    torch.save(
        {f"module.{key}": value for key, value in dsn.state_dict().items()}, tmp_path / "dsn.pth"
    )
    safetensors.torch.save_file(dfcn.state_dict(), tmp_path / "dfcn.safetensors")
    run_cli(
        "export",
        "--dsn",
        tmp_path / "dsn.pth",
        "--dfcn",
        tmp_path / "dfcn.safetensors",
        "-o",
        tmp_path / "b",
    )
    model = maskrt.load(tmp_path / "b")
    image_path = sample_photos()[3]
    outputs = model.pipeline.infer([read_image(image_path)])
    with torch.no_grad():
        counts = dsn(preprocess_image(outputs["image"], 224)).softmax(1)
        (logits, features) = dfcn(preprocess_image(outputs["image"], 340))
    assert outputs["features"].shape == (1, dfcn.classifier.in_channels, 340, 340)
    assert outputs["saliency"].std() > 1e-3
    np.testing.assert_allclose(outputs["counts"], counts, atol=1e-4)
    np.testing.assert_allclose(outputs["saliency"], logits.softmax(1)[:, 1:], atol=1e-4)
    np.testing.assert_allclose(outputs["features"], features, atol=1e-3)
    assert "Images: 1" in run_cli(
        "segment", image_path, "-m", tmp_path / "b", "-o", tmp_path / "out"
    )
    assert_builds_in_every_precision(bundle := Bundle.read(tmp_path / "b"))

    # Every convolution is in a backbone, except those of DFCN's decoder and classifier.
    convolution_counts = Counter()
    for role in ("dsn", "dfcn"):
        onnx_model = onnx.load_from_string(bundle.graph(role))
        producers = map_producers(onnx_model.graph.node)
        stages = assign_stages(onnx_model, bundle.manifest.stage_ends)
        convolution_counts.update(
            (role, stages.get(n)) for n, node in producers.items() if "Conv" in node.op_type
        )

    def count_convolutions(*modules):
        return sum("Conv" in type(m).__name__ for module in modules for m in module.modules())

    assert convolution_counts == {
        ("dsn", "backbone"): count_convolutions(dsn),
        ("dfcn", "backbone"): count_convolutions(
            dfcn.stem, dfcn.down, dfcn.transitions, dfcn.bottom
        ),
        ("dfcn", "neck"): count_convolutions(dfcn.upsample, dfcn.up),
        ("dfcn", None): 1,
    }


def test_mismatched_keys_are_reported(tmp_path):
    state = DFCN().state_dict()
    state["stem.weights"] = state.pop("stem.weight")
    state["classifier.bias"] = torch.zeros(3)
    torch.save({"state_dict": state, "epoch": 3}, tmp_path / "a.pt")
    with pytest.raises(
        MaskrtError,
        match=r"1 missing \(stem.weight\); 1 unexpected \(stem.weights\)"
        r".*classifier.bias \(3,\) for \(2,\)",
    ):
        load_dfcn(tmp_path / "a.pt")
    with pytest.raises(MaskrtError, match="does not match DSN"):
        load_dsn(tmp_path / "a.pt")


def test_a_pickled_module_is_not_run(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "a.pt")
    with pytest.raises(MaskrtError, match="a state dict of tensors"):
        load_dsn(tmp_path / "a.pt")


def test_preset_trunk_matches_transformers():
    transformers = pytest.importorskip("transformers")
    weights, bundle = make_narrow_dinov2()
    config = transformers.Dinov2Config(
        hidden_size=WIDTH, num_attention_heads=2, mlp_ratio=1, image_size=9 * 14, patch_size=14
    )
    state = {name: torch.from_numpy(values) for name, values in weights.items()}
    reference = transformers.Dinov2Model.from_pretrained(None, config=config, state_dict=state)
    images = np.random.default_rng(0).integers(0, 256, (2, 3, SIDE, SIDE), np.uint8)
    actual = CpuEngine(detach_head(bundle, ["patches"]).graph("trunk"))({"image": images})
    with torch.no_grad():
        outputs = reference(preprocess_image(images, SIDE // 2), output_hidden_states=True)
    tapped_tokens = [
        torch.nn.functional.layer_norm(outputs.hidden_states[layer][:, 1:], [WIDTH])
        for layer in TAPPED_LAYERS
    ]
    expected = torch.cat(tapped_tokens, dim=2).reshape(2, 4, 4, -1)
    np.testing.assert_allclose(actual["patches"], expected, atol=1e-3)
