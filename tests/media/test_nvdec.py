"""NVDEC against the CPU decoder. Tests that take `decoder` run on a fake, and on a real GPU."""

import logging
import pickle
from contextlib import closing
from itertools import islice
from threading import Event

import av
import numpy as np
import pytest
from conftest import has_gpu

import maskrt
from maskrt.core.nv12 import Nv12Frame
from maskrt.media.video.frames import LazyImage
from maskrt.media.video.reader import read_frames
from maskrt.media.video.sources import parse_sources
from maskrt.runtime.model import Model
from maskrt.runtime.streams import MAX_GPU_FRAMES
from support.clips import (
    infer_frame_index,
    make_numbered_image,
    make_textured_image,
    read_until_error,
    write_clip,
    write_yuv_clip,
)
from support.fake_nvdec import FakeNvdec
from support.rtsp import Camera

SD, HD = (144, 200), (720, 1280)  # NVDEC needs at least 144x144 for HEVC
requires_gpu = pytest.mark.skipif(not has_gpu(), reason="needs an NVIDIA GPU and CuPy")


@pytest.fixture(autouse=True)
def log_diagnostics(caplog):
    """pytest shows these with a failure: the versions, and the reason for each CPU fallback."""
    caplog.set_level(logging.INFO, "maskrt")
    print(f"PyAV {av.__version__}, FFmpeg {av.ffmpeg_version_info}")
    if has_gpu():
        av.logging.set_level(av.logging.WARNING)
    yield
    av.logging.set_level(None)


@pytest.fixture
def fake_nvdec(monkeypatch):
    return FakeNvdec(monkeypatch)


@pytest.fixture(params=["fake_nvdec", pytest.param("gpu", marks=requires_gpu)])
def decoder(request):
    request.getfixturevalue(request.param)
    return request.param


def write_textured_clip(path, frame_count=12, size=SD, **options):
    images = [make_textured_image(index, *size) for index in range(frame_count)]
    return write_yuv_clip(path, images, **options)


def compare_with_cpu(path):
    """Assert the CPU's frames and error. Return each NV12 frame (None if RGB), and the error."""
    expected, expected_error = read_until_error(path)
    actual, actual_error = read_until_error(path, "cuda")
    inputs = [frame.model_input for frame in actual]
    print("decoded on:", "".join("G" if isinstance(i, Nv12Frame) else "c" for i in inputs))
    assert actual_error == expected_error
    assert [(f.index, f.time, f.last) for f in actual] == [
        (f.index, f.time, f.last) for f in expected
    ]
    for frame, reference in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(frame.pixels, reference.pixels, f"frame {frame.index}")
    return [i if isinstance(i, Nv12Frame) else None for i in inputs], actual_error


COLOR_CASES = [
    (SD, "bt601", False, False),
    (HD, "bt709", False, False),
    (SD, "bt709", False, True),
    (SD, "bt709", True, True),
    (SD, "bt601", True, True),
    (SD, "bt2020", False, True),
]


@pytest.mark.parametrize(("size", "matrix", "full_range", "tagged"), COLOR_CASES)
def test_frames_carry_matrix_and_range(decoder, tmp_path, size, matrix, full_range, tagged):
    options = {"matrix": matrix, "full_range": full_range, "tagged": tagged}
    frames, error = compare_with_cpu(write_textured_clip(tmp_path / "a.mp4", 2, size, **options))
    assert error is None and all(frames), "fell back to the CPU: see the captured log"
    assert {(f.shape, f.chroma.shape, f.matrix, f.full_range) for f in frames} == {
        ((*size, 3), (size[0] // 2, size[1] // 2, 2), matrix, full_range)
    }


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mkv", "libx264"),
        ("a.avi", "libx264"),
        ("a.h264", "libx264"),
        ("a.ts", "libx265"),
        ("a.webm", "libvpx-vp9"),
    ],
)
def test_more_frames_than_decoder_surfaces_stay_valid(decoder, tmp_path, name, codec):
    """NVDEC has at most 32 surfaces, and every frame is referenced until the last is decoded."""
    frames, error = compare_with_cpu(write_textured_clip(tmp_path / name, 40, codec=codec))
    assert error is None and len(frames) == 40
    assert all(frames), "fell back to the CPU: see the captured log"


def set_pixel_format(name):
    return lambda stream: setattr(stream.codec_context, "pix_fmt", name)


def set_rotation(degrees, **flips):
    def configure_stream(stream):
        if not hasattr(stream, "set_display_rotation"):
            pytest.skip("needs PyAV 18")
        stream.set_display_rotation(degrees, **flips)

    return configure_stream


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"codec": "mpeg4"}, id="mpeg4"),
        pytest.param({"configure_stream": set_pixel_format("yuv420p10le")}, id="10-bit"),
        pytest.param({"configure_stream": set_pixel_format("yuv444p")}, id="4:4:4"),
        pytest.param({"configure_stream": set_rotation(90)}, id="rotated"),
        pytest.param({"configure_stream": set_rotation(0, vflip=True)}, id="mirrored"),
    ],
)
def test_unsupported_video_decodes_on_cpu(decoder, tmp_path, options):
    frames, error = compare_with_cpu(write_clip(tmp_path / "a.mp4", 4, SD, **options))
    assert (frames, error) == ([None] * 4, None)


def test_pixel_format_change_continues_on_cpu(decoder, tmp_path):
    first = write_clip(tmp_path / "1.h264", 20, SD)
    second = write_clip(
        tmp_path / "2.h264", 5, SD, configure_stream=set_pixel_format("yuv420p10le")
    )
    (tmp_path / "a.h264").write_bytes(first.read_bytes() + second.read_bytes())
    frames, error = compare_with_cpu(tmp_path / "a.h264")
    assert error is None and len(frames) == 25 and frames[0] and not any(frames[20:])


def test_damage_inside_a_slice_is_reported(decoder, tmp_path):
    path = write_textured_clip(tmp_path / "a.mp4", 40)
    with av.open(path) as container:
        packet = [packet for packet in container.demux() if packet.is_keyframe][2]
    data = bytearray(path.read_bytes())
    start = packet.pos + packet.size // 4
    data[start : start + packet.size // 2] = bytes(packet.size // 2)  # the headers stay valid
    path.write_bytes(data)
    frames, error = compare_with_cpu(path)
    assert "damaged" in error and frames[0] and 20 <= len(frames) < 40


@pytest.mark.parametrize("absent", ["has_driver", "has_decoder_unit"])
def test_missing_nvdec_needs_no_second_open(fake_nvdec, tmp_path, monkeypatch, absent):
    path = write_textured_clip(tmp_path / "a.mp4")
    opened = []
    open_file = av.open
    setattr(fake_nvdec, absent, False)
    monkeypatch.setattr(av, "open", lambda *a, **k: opened.append(a) or open_file(*a, **k))
    assert compare_with_cpu(path) == ([None] * 12, None)
    assert len(opened) == 2  # once for each device


@pytest.mark.parametrize("fail_at_frame", [1, 2, 7, 12])
def test_nvdec_failure_loses_and_repeats_no_frame(fake_nvdec, tmp_path, fail_at_frame):
    fake_nvdec.fail_at_frame = fail_at_frame
    frames, error = compare_with_cpu(write_textured_clip(tmp_path / "a.mp4"))
    assert error is None and len(frames) == 12 and frames[-1] is None


def test_live_source_uses_nvdec(decoder, tmp_path):
    camera = Camera(tmp_path)
    camera.start(SD)
    try:
        (source,) = parse_sources([camera.url])
        with closing(read_frames(source, Event(), device="cuda")) as reader:
            frames = list(islice(reader, 5))
    finally:
        camera.kill()
    assert all(frame.live and isinstance(frame.model_input, Nv12Frame) for frame in frames)
    for frame in frames:
        left = np.flatnonzero(frame.pixels[SD[0] // 2, :, 0] > 160)[0]
        expected = make_numbered_image(infer_frame_index([left], SD[1]), *SD)
        assert np.abs(frame.pixels - expected.astype(int)).mean() < 3


def test_stream_converts_lazily_and_bounds_gpu_memory(
    fake_nvdec, red_box_bundle, tmp_path, monkeypatch
):
    model = maskrt.load(red_box_bundle, device="cpu")
    call = Model.predict_batch
    path = write_textured_clip(tmp_path / "a.mp4", 20)
    expected = list(maskrt.stream(model, path))

    def call_on_nv12(model, frames, options):
        assert all(isinstance(frame, Nv12Frame) for frame in frames)
        return call(model, [LazyImage(frame).to_rgb() for frame in frames], options)

    monkeypatch.setattr(Model, "predict_batch", call_on_nv12)
    monkeypatch.setattr(Model, "device", property(lambda _: "cuda"), raising=False)
    frames = list(maskrt.stream(model, path))
    on_host = [isinstance(frame._image.data.luma, np.ndarray) for frame in frames]
    assert on_host == [True] * (20 - MAX_GPU_FRAMES) + [False] * MAX_GPU_FRAMES
    for frame, reference in zip(frames, expected, strict=True):
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(frame)).image, reference.image)
        assert frame.image is frame.image and frame.image.flags.writeable
        assert frame.instances.records() == reference.instances.records()


@requires_gpu
@pytest.mark.parametrize(("size", "matrix", "full_range", "tagged"), COLOR_CASES)
def test_stream_results_match_cpu(gpu, red_box_bundle, tmp_path, size, matrix, full_range, tagged):
    options = {"matrix": matrix, "full_range": full_range, "tagged": tagged}
    paths = [write_textured_clip(tmp_path / f"{n}.mp4", 20, size, **options) for n in range(2)]
    paths.append(write_textured_clip(tmp_path / "fallback.mp4", 20, codec="mpeg4"))
    results = {}
    for device in ("cpu", "cuda"):
        frames = list(
            maskrt.stream(maskrt.load(red_box_bundle, device=device, batch_size=2), paths)
        )
        results[device] = sorted(frames, key=lambda frame: (frame.source, frame.index))
    on_gpu = [isinstance(frame._image, LazyImage) for frame in results["cuda"]]
    assert on_gpu == [True] * 40 + [False] * 20, "see the captured log for the fallback's reason"
    for actual, expected in zip(results["cuda"], results["cpu"], strict=True):
        label = f"{actual.source}, frame {actual.index}"
        assert (actual.index, actual.time) == (expected.index, expected.time), label
        np.testing.assert_array_equal(actual.image, expected.image, label)
        # One pixel of the network's 128x96 input: the kernel rounds unlike libswscale.
        tolerance = 1.01 * actual.image.shape[1] / 128
        np.testing.assert_allclose(
            actual.instances.boxes, expected.instances.boxes, atol=tolerance, err_msg=label
        )


@requires_gpu
def test_stream_reports_damage_like_cpu(gpu, red_box_bundle, tmp_path):
    path = write_textured_clip(tmp_path / "a.mkv", 60)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    results = []
    for device in ("cpu", "cuda"):
        times = []
        with pytest.raises(maskrt.MaskrtError) as caught:
            for frame in maskrt.stream(maskrt.load(red_box_bundle, device=device), path):
                times.append(frame.time)
        results.append((times, str(caught.value)))
    assert results[0] == results[1] and results[0][0]
