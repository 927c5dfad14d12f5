import numpy as np
import pytest

from maskrt.core.geometry import Placement, compute_canvas, compute_placement
from maskrt.core.manifest import Preprocessing

STRETCHED = Preprocessing(768, 768, stride=32)


@pytest.mark.parametrize(
    ("source", "expected"),
    [((1080, 1920), (448, 768)), ((640, 480), (768, 576)), ((1, 9000), (32, 768))],
)
def test_a_stride_without_a_letterbox_keeps_the_aspect_ratio(source, expected):
    assert compute_canvas(source, STRETCHED) == expected


def test_a_stretched_image_fills_a_canvas_that_the_graph_accepts():
    spec = Preprocessing(352, 416, stride=32)
    for source in np.random.default_rng(0).integers(1, 5000, (300, 2)).tolist():
        height, width = compute_canvas(source, spec)
        assert height % 32 == width % 32 == 0 and max(height / 352, width / 416) == 1
        assert compute_placement(source, spec) == Placement(0, 0, width, height)
