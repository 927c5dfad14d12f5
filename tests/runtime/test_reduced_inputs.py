import io

import numpy as np
import pytest
from PIL import Image

from maskrt.media import images
from maskrt.runtime.model import Model
from maskrt.runtime.settings import Settings
from support.fake_gpu import provide_engine
from support.networks import (
    make_grid_detector,
    make_grid_image,
    make_voting_image,
    make_voting_mdnn,
)


@pytest.mark.parametrize("device_name", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("make_bundle", "pixels"),
    [
        (make_grid_detector, make_grid_image(20, 400, 480)),
        (make_voting_mdnn, make_voting_image(3, 384, 768)),
    ],
    ids=["usd", "mdnn"],
)
def test_reduced_jpeg_gives_the_results_of_its_full_size_pixels(
    make_bundle, pixels, device_name, request, monkeypatch
):
    monkeypatch.setattr(images, "_MIN_REDUCED_PIXELS", 0)
    settings = Settings(batch_size=2)
    if device_name == "cuda":
        engine = provide_engine("onnxruntime", request.getfixturevalue("gpu"), monkeypatch)
        settings = Settings(batch_size=2, engine=engine)
    model = Model(make_bundle(), device_name, settings)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=100, subsampling=0)
    data = file.getvalue()
    reduced = images.read_reduced_image(data, model.manifest.preprocessing)
    assert reduced.pixels.size * 64 == pixels.size
    actual, expected = model([data, images.read_image(data)])
    assert actual.records() == model(reduced).records()
    assert actual.size == expected.size and len(actual) == len(expected) > 0
    np.testing.assert_allclose(np.sort(actual.boxes, 0), np.sort(expected.boxes, 0), atol=2)
    assert (actual.masks.dense().any(0) == expected.masks.dense().any(0)).mean() > 0.995
