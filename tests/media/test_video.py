from fractions import Fraction
from threading import Event

import av
import numpy as np
import pytest

from maskrt import MaskrtError
from maskrt.media.video.encoder import VideoEncoder
from maskrt.media.video.frames import DecodedFrame
from maskrt.media.video.reader import read_frames
from maskrt.media.video.sources import Source
from support.clips import (
    decode_with_opencv,
    get_frame_box,
    make_numbered_image,
    write_clip,
    write_yuv_clip,
)
from support.shared import get_shared_path

IRREGULAR_TIMES_MS = [0, 40, 50, 300, 333, 1000, 1040, 1100]


def decode_file(path):
    return list(read_frames(Source.from_file(path), Event()))


def find_left_edge(pixels):
    return np.flatnonzero(pixels[40, :, 0] > 160)[0]


def is_close(first, second, tolerance=3):
    return first.shape == second.shape and np.abs(first - second.astype(int)).mean() < tolerance


def set_10_bit_format(stream):
    stream.codec_context.pix_fmt = "yuv420p10le"


def set_short_gop(stream):
    stream.codec_context.gop_size = 10


def enable_interlacing(stream):
    stream.codec_context.options = {"flags": "+ildct+ilme", "crf": "10"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("rtsp:50% é.MOV", {}),
        ("a.mkv", {"configure_stream": set_10_bit_format}),
        ("a.webm", {"codec": "libvpx-vp9"}),
        ("a.avi", {}),
        ("b.avi", {"codec": "mpeg4"}),
        ("a.ts", {"configure_stream": enable_interlacing, "output_ts_offset": "3600"}),
        ("a.mpg", {"codec": "mpeg2video"}),
        ("a.wmv", {"codec": "wmv2"}),
        ("a.flv", {}),
        ("a.h264", {}),
    ],
)
def test_every_frame_is_decoded_once_with_its_timestamp(tmp_path, name, options):
    decoded = decode_file(write_clip(tmp_path / name, 30, **options))
    assert [(frame.index, frame.last) for frame in decoded] == [(n, n == 29) for n in range(30)]
    edges = [find_left_edge(frame.pixels) for frame in decoded]
    np.testing.assert_allclose(edges, [get_frame_box(n)[0] for n in range(30)], atol=1)
    np.testing.assert_allclose([frame.time for frame in decoded], np.arange(30) / 25, atol=1e-6)


def test_timestamps_are_continuous_across_concatenated_files(tmp_path):
    part = write_clip(tmp_path / "part.ts", 30).read_bytes()
    (tmp_path / "a.ts").write_bytes(part + part)
    times = [frame.time for frame in decode_file(tmp_path / "a.ts")]
    np.testing.assert_allclose(times, np.arange(60) / 25, atol=1e-6)


def test_real_footage_matches_opencv():
    path = get_shared_path("data/video/car-detection.mp4")
    times, frames = decode_with_opencv(path)
    decoded = decode_file(path)
    np.testing.assert_allclose([frame.time for frame in decoded], times, atol=1e-6)
    assert decoded[-1].last and all(is_close(decoded[n].pixels, frames[n]) for n in (0, 90, -1))


@pytest.mark.skipif(not hasattr(av.VideoStream, "set_display_rotation"), reason="needs PyAV 18")
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation_count", [0, 1, 2, 3])
def test_frames_are_upright(tmp_path, rotation_count, mirrored):
    def set_rotation(stream):
        stream.set_display_rotation(90 * rotation_count, hflip=mirrored)

    path = write_clip(tmp_path / "a.mp4", 3, configure_stream=set_rotation)
    expected = np.rot90(make_numbered_image(2), rotation_count)  # anticlockwise, and then mirrored
    assert is_close(decode_file(path)[2].pixels, expected[:, ::-1] if mirrored else expected, 1.5)
    if not mirrored:
        assert is_close(decode_file(path)[2].pixels, decode_with_opencv(path)[1][2], 1.5)


@pytest.mark.parametrize(
    ("size", "matrix", "full_range", "tagged"),
    [
        ((96, 128), "bt601", False, False),
        ((576, 1024), "bt601", False, False),
        ((854, 480), "bt601", False, False),
        ((720, 1280), "bt709", False, False),
        ((1280, 536), "bt709", False, False),
        ((720, 1280), "bt601", False, True),
        ((96, 128), "bt709", False, True),
        ((96, 128), "bt709", True, True),
        ((96, 128), "bt2020", False, True),
    ],
)
def test_colors_are_preserved_by_decoding_and_encoding(tmp_path, size, matrix, full_range, tagged):
    image = np.full((*size, 3), (30, 200, 60), np.uint8)
    path = write_yuv_clip(tmp_path / "a.mp4", [image], "libx264", matrix, full_range, tagged)
    (first,) = decode_file(path)
    encode_frames(tmp_path / "b.mp4", [first])
    for pixels in (first.pixels, decode_file(tmp_path / "b.mp4")[0].pixels):
        np.testing.assert_allclose(pixels[50, 50], (30, 200, 60), atol=5)


def encode_frames(path, frames):
    encoder = VideoEncoder(path, frames[0])
    for frame in frames:
        encoder.add_frame(frame)
    encoder.close()


def test_encoder_preserves_irregular_times_odd_sizes_and_aspect_ratio(tmp_path):
    def set_wide_pixels(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    decoded = decode_file(
        write_clip(
            tmp_path / "a.mp4",
            size=(97, 129),
            timestamps_ms=IRREGULAR_TIMES_MS,
            configure_stream=set_wide_pixels,
        )
    )
    assert decoded[0].pixels.shape == (97, 129, 3)
    encode_frames(tmp_path / "b.mp4", decoded)
    times, frames = decode_with_opencv(tmp_path / "b.mp4")
    np.testing.assert_allclose(times, np.array(IRREGULAR_TIMES_MS) / 1000, atol=1e-6)
    assert all(
        is_close(image[:97, :129], frame.pixels, 5)
        for image, frame in zip(frames, decoded, strict=True)
    )
    with av.open(tmp_path / "b.mp4") as file:
        codec = file.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
        assert codec.sample_aspect_ratio == Fraction(4, 3)
    data = (tmp_path / "b.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")  # allows progressive playback


def test_a_live_recording_spans_a_long_outage_and_a_new_size(tmp_path):
    times_and_sizes = [(0, 96, 128), (0.5, 96, 128), (86_400, 192, 192), (86_400.04, 192, 192)]
    frames = [
        DecodedFrame(make_numbered_image(9, *size), 0, seconds, 0.04, 0.04, 1, 1.0)
        for seconds, *size in times_and_sizes
    ]
    encode_frames(tmp_path / "a.mp4", frames)
    times, images = decode_with_opencv(tmp_path / "a.mp4")
    np.testing.assert_allclose(times, [seconds for seconds, *_ in times_and_sizes], atol=1e-6)
    assert images[3].shape == (96, 128, 3) and is_close(
        images[3][:, 16:112], make_numbered_image(9, 96, 96), 5
    )


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_truncated_file_yields_its_frames_and_then_raises(tmp_path, name):
    index_first = {"movflags": "faststart"} if name == "a.mp4" else {}
    data = write_clip(tmp_path / name, 200, **index_first).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) * 2 // 3])
    decoded = []
    with pytest.raises(MaskrtError, match="truncated"):
        for frame in read_frames(Source.from_file(tmp_path / name), Event()):
            decoded.append(frame)
    assert 20 < len(decoded) < 200 and not decoded[-1].last


def test_invalid_video_file_is_rejected(tmp_path):
    write_clip(tmp_path / "other.mp4")
    file_contents = [b"", b"not a video", b"ffconcat version 1.0\nfile other.mp4\n"]
    for content in file_contents:
        (tmp_path / "a.mp4").write_bytes(content)
        with pytest.raises(MaskrtError, match=r"a\.mp4: damaged, unfinished, or not a video"):
            decode_file(tmp_path / "a.mp4")
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W16000 H16000 F25:1 C420\nFRAME\n")
    with pytest.raises(MaskrtError, match="limit is 120,000,000"):
        decode_file(tmp_path / "a.y4m")
    with pytest.raises(MaskrtError, match="No such file"):
        decode_file(tmp_path / "absent.mp4")


def test_damage_in_the_middle_is_reported_and_the_frames_after_it_are_kept(tmp_path):
    path = write_clip(tmp_path / "a.mp4", 40, configure_stream=set_short_gop)
    with av.open(path) as file:
        packet = list(file.demux())[15]
    data = bytearray(path.read_bytes())
    data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(data)
    decoded = []
    with pytest.raises(MaskrtError, match="damaged"):
        for frame in read_frames(Source.from_file(path), Event()):
            decoded.append(frame)
    assert (decoded[-1].time, find_left_edge(decoded[-1].pixels)) == (pytest.approx(39 / 25), 78)
    assert all(
        is_close(frame.pixels, make_numbered_image(round(frame.time * 25)), 1.5)
        for frame in decoded
    )


def test_a_capture_may_begin_between_key_frames(tmp_path):
    data = write_clip(tmp_path / "a.ts", 40, configure_stream=set_short_gop).read_bytes()
    (tmp_path / "a.ts").write_bytes(data[188 * 12 :])
    decoded = decode_file(tmp_path / "a.ts")
    assert [find_left_edge(frame.pixels) for frame in decoded] == list(range(20, 80, 2))
    assert decoded[-1].last


def test_tags_need_not_be_utf8(tmp_path):
    write_clip(
        path := tmp_path / "a.mkv",
        configure_stream=lambda stream: stream.metadata.update(title="Cafe"),
    )
    assert b"Cafe" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Cafe", "Café".encode("latin-1")))
    assert len(decode_file(path)) == 12
