"""The kernel that takes an NV12 frame to a network's input, against FFmpeg and OpenCV."""

import av
import cv2
import numpy as np
import pytest

from maskrt.core.manifest import Preprocessing
from maskrt.core.nv12 import Nv12Frame
from maskrt.kernels.cuda.batch import pack_frame
from maskrt.kernels.resize import plan_resize
from maskrt.runtime.model import Model
from maskrt.runtime.settings import Settings
from support.fake_gpu import provide_engine
from support.networks import make_grid_detector, make_grid_image

HEIGHT = 48
WIDTH = 64


def upload_planes(gpu, luma, chroma, matrix, full_range):
    """With padded rows, as a decoder's surfaces have."""
    luma, chroma = (
        gpu.upload(np.hstack([plane, 255 - plane]))[:, : plane.shape[1]] for plane in (luma, chroma)
    )
    return Nv12Frame(luma, chroma, matrix, full_range)


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("matrix", "ffmpeg_id"), [("bt601", 5), ("bt709", 1), ("bt2020", 9)])
@pytest.mark.parametrize("size", [(HEIGHT, WIDTH), (21, 37)])
def test_colours_match_ffmpeg_for_each_matrix_and_range(gpu, matrix, ffmpeg_id, full_range, size):
    rng = np.random.default_rng(0)
    luma = rng.integers(16, 236, (HEIGHT, WIDTH), np.uint8)
    chroma = rng.integers(16, 241, (HEIGHT // 2, WIDTH // 2, 2), np.uint8)
    planar = np.concatenate([luma.ravel(), chroma.transpose(2, 0, 1).ravel()]).reshape(-1, WIDTH)
    reference = av.VideoFrame.from_ndarray(planar, format="yuv420p")
    reference.colorspace = ffmpeg_id
    reference.color_range = 2 if full_range else 1
    rgb = reference.reformat(format="rgb24", dst_colorspace="ITU601").to_ndarray()
    expected = cv2.resize(rgb, size[::-1])

    frame = upload_planes(gpu, luma, chroma, matrix, full_range)
    packed = pack_frame(frame, plan_resize((HEIGHT, WIDTH), Preprocessing(*size)))
    planes = gpu.xp.empty((1, 3, *size), np.uint8)
    gpu.loops("resize").resize_frames(gpu.upload(np.frombuffer(packed, np.uint8)), planes)
    # FFmpeg's fixed-point tables are up to three levels from the exact value.
    np.testing.assert_allclose(gpu.download(planes)[0].transpose(1, 2, 0), expected, atol=3)


def test_a_model_takes_nv12_and_rgb_frames_in_one_batch(gpu, monkeypatch):
    engine = provide_engine("onnxruntime", gpu, monkeypatch)
    model = Model(make_grid_detector(), "cuda", Settings(batch_size=2, engine=engine))
    image = make_grid_image(17)
    luma, v, u = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb))  # full-range BT.601
    frame = upload_planes(gpu, luma, np.dstack([u, v])[::2, ::2], "bt601", True)
    actual, expected = model([frame, image])
    assert len(actual) == 17 and actual.size == expected.size
    np.testing.assert_allclose(actual.scores, expected.scores, atol=0.01)
