import numpy as np

from maskrt.core.manifest import Origin
from maskrt.export.presets.definitions import PRESET_DEFINITIONS
from maskrt.export.presets.dinov2 import build_trunk_bundle

WIDTH = 128
SIDE = 112  # 4×4 patches


def make_narrow_dinov2():
    """Return seeded weights under DINOv2's names, and the `mdnn` preset's trunk built from them."""
    shapes = {
        "embeddings.cls_token": (1, 1, WIDTH),
        "embeddings.position_embeddings": (1, 1 + 9 * 9, WIDTH),
        "embeddings.patch_embeddings.projection.weight": (WIDTH, 3, 14, 14),
        "embeddings.patch_embeddings.projection.bias": (WIDTH,),
    }
    for prefix in (f"encoder.layer.{layer}" for layer in range(12)):
        for name in (
            *(f"attention.attention.{projection}" for projection in ("query", "key", "value")),
            *("attention.output.dense", "mlp.fc1", "mlp.fc2", "norm1", "norm2"),
        ):
            shapes[f"{prefix}.{name}.weight"] = (WIDTH,) if "norm" in name else (WIDTH, WIDTH)
            shapes[f"{prefix}.{name}.bias"] = (WIDTH,)
        shapes |= {f"{prefix}.layer_scale{number}.lambda1": (WIDTH,) for number in (1, 2)}
    rng = np.random.default_rng(0)
    weights = {
        name: rng.normal(0, 0.5 if len(shape) in (1, 3) else 0.1, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    salient = PRESET_DEFINITIONS["mdnn"].salient
    return weights, build_trunk_bundle(weights, salient, Origin(name="trunk"), SIDE)
