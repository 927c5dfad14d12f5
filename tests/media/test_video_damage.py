"""Damaged recordings are reported with their intact frames kept, and healthy ones are not."""

import re
from fractions import Fraction

import av
import numpy as np
import pytest

from support.clips import make_textured_image, read_until_error, write_clip, write_yuv_clip
from support.damage import FORMATS, KINDS, is_detectable, read_checksums, run_trials
from support.damage import write_healthy_clip as write_uncached_clip
from support.shared import get_shared_path


@pytest.fixture(scope="module")
def get_clip(tmp_path_factory):
    directory = tmp_path_factory.mktemp("healthy")

    def get_clip(suffix, codec="libx264"):
        path = directory / f"{codec}.{suffix}"
        return path if path.exists() else write_uncached_clip(directory, suffix, codec)

    return get_clip


def list_packets(path):
    with av.open(path) as container:
        return [packet for packet in container.demux(video=0) if packet.size]


def parse_damage_time(error):
    return float(re.search(r"damaged at ([\d.]+) s", error)[1])


def copy_stream(source, path, start=0, shift=0, audio_seconds=0, **muxer):
    """Remux from packet `start` on, `shift` frames earlier, as `ffmpeg -ss T -c copy` does."""
    with av.open(source) as reader, av.open(path, "w", options=muxer) as writer:
        video = writer.add_stream_from_template(reader.streams.video[0])
        audio = writer.add_stream("aac", 44100, layout="mono") if audio_seconds else None
        for packet in [p for p in reader.demux(video=0) if p.size][start:]:
            ticks = int(Fraction(shift, 25) / packet.time_base)
            packet.pts = packet.pts - ticks
            packet.dts = packet.dts - ticks
            packet.stream = video
            writer.mux(packet)
        if audio:
            silence = np.zeros((1, 44100 * audio_seconds), np.float32)
            frame = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            frame.sample_rate = 44100
            frame.pts = 0
            writer.mux(audio.encode(frame) + audio.encode())
    return path


@pytest.mark.parametrize(("suffix", "codec"), FORMATS)
def test_random_damage_gives_clean_result_or_error(get_clip, suffix, codec):
    kinds = [kind for kind in KINDS if is_detectable(suffix, codec, kind)]
    trials = list(run_trials(get_clip(suffix, codec), kinds, trial_count=4))
    assert [trial for trial in trials if trial.outcome == "missed"] == []
    assert sum(trial.outcome == "reported" for trial in trials) > len(trials) / 2


@pytest.mark.parametrize(("suffix", "codec"), FORMATS)
def test_hole_is_reported_with_its_time_and_intact_frames_are_kept(
    get_clip, tmp_path, suffix, codec
):
    healthy = get_clip(suffix, codec)
    packets = list_packets(healthy)
    data = bytearray(healthy.read_bytes())
    start = packets[14].pos + 8
    end = max(packets[15].pos + 40, start + 400)
    data[start:end] = bytes(end - start)
    (path := tmp_path / healthy.name).write_bytes(data)
    (expected, _) = read_checksums(healthy)
    (actual, error) = read_checksums(path)
    assert 0.3 <= parse_damage_time(error) <= 0.64
    assert set(actual) < set(expected)
    assert actual[:8] == expected[:8]
    assert actual[-5:] == expected[-5:] or suffix == "flv"  # whose demuxer may stop at a hole


@pytest.mark.parametrize(
    ("name", "frame_count", "seconds"),
    [
        ("hole.webm", 40, 2),
        ("loss.h264.ts", 30, 0),
        ("lastsecond.mkv", 50, 5),
        ("cut.hevc.ts", 30, 3),
    ],
)
def test_damaged_sample_files(name, frame_count, seconds):
    frames, error = read_until_error(get_shared_path(f"cases/files/{name}"))
    assert (len(frames), parse_damage_time(error)) == (frame_count, seconds)
    assert not frames[-1].last


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "flv", "mxf", "y4m", "wmv"])
def test_loss_of_only_the_last_frame_is_reported(get_clip, tmp_path, suffix):
    codec = {"mxf": "mpeg2video", "y4m": "wrapped_avframe", "wmv": "wmv2"}.get(suffix, "libx264")
    healthy = get_clip(suffix, codec)
    (path := tmp_path / healthy.name).write_bytes(
        healthy.read_bytes()[: list_packets(healthy)[-1].pos + 1]
    )
    frames, error = read_until_error(path)
    assert 20 <= len(frames) < 30 and "truncated" in error


def test_hevc_cut_between_transport_packets_is_reported(get_clip, tmp_path):
    healthy = get_clip("ts", "libx265")
    keyframe = [packet for packet in list_packets(healthy) if packet.is_keyframe][1]
    (tmp_path / "a.ts").write_bytes(healthy.read_bytes()[: keyframe.pos + 188 * 20])
    actual, error = read_checksums(tmp_path / "a.ts")
    assert "truncated" in error and actual and set(actual) < set(read_checksums(healthy)[0])


def test_zeros_after_the_last_hevc_frame_are_damage_only_if_they_replace_data(get_clip, tmp_path):
    data = get_clip("mp4", "libx265").read_bytes()
    (tmp_path / "a.mp4").write_bytes(data[:-200] + bytes(200))
    assert "truncated" in read_until_error(tmp_path / "a.mp4")[1]
    healthy = get_clip("hevc", "libx265")
    (tmp_path / "a.hevc").write_bytes(healthy.read_bytes() + bytes(200))
    assert read_checksums(tmp_path / "a.hevc") == read_checksums(healthy)


@pytest.mark.parametrize("index", [0, 9, 12])
def test_one_lost_transport_packet_is_reported(get_clip, tmp_path, index):
    """The last one of a frame. Frame 9 precedes a key frame, as the end of a joined file does."""
    healthy = get_clip("ts")
    data = healthy.read_bytes()
    offset = list_packets(healthy)[index + 1].pos - 188
    while data[offset + 1] & 0x1F != 1 or data[offset + 2]:  # FFmpeg's video PID is 0x100
        offset -= 188
    (tmp_path / "a.ts").write_bytes(data[:offset] + data[offset + 188 :])
    actual, error = read_checksums(tmp_path / "a.ts")
    assert "packets are missing" in error and set(actual) < set(read_checksums(healthy)[0])


@pytest.mark.parametrize("suffix", ["mp4", "flv"])
def test_unreadable_first_keyframe_is_reported(get_clip, tmp_path, suffix):
    data = get_clip(suffix).read_bytes()
    slice_start = data.index(b"\x65\x88", list_packets(get_clip(suffix))[0].pos)
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(data[:slice_start] + b"\x0c" + data[slice_start + 1 :])  # now filler data
    frames, error = read_until_error(path)
    assert (len(frames), parse_damage_time(error)) == (20, 0)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "flv"])
def test_healthy_edits_report_no_damage(get_clip, tmp_path, suffix):
    source = get_clip("mp4")
    path = tmp_path / f"a.{suffix}"
    variants = {
        "variable rate": (6, lambda: write_clip(path, timestamps_ms=[0, 40, 50, 3000, 3033, 9000])),
        "longer audio": (30, lambda: copy_stream(source, path, audio_seconds=3)),
        "trim at a key frame": (20, lambda: copy_stream(source, path, 10, 10)),
        # MP4 hides the first three frames with an edit list.
        "trim": (17 if suffix == "mp4" else 20, lambda: copy_stream(source, path, 10, 13)),
        "trim between key frames": (20, lambda: copy_stream(source, path, 4, 4)),
    }
    for name, (frame_count, write_variant) in variants.items():
        frames, error = read_until_error(write_variant())
        assert (len(frames), error, frames[-1].last) == (frame_count, None, True), name


@pytest.mark.parametrize(
    ("name", "muxer"),
    [
        ("a.mkv", {"live": "1"}),
        ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.m2ts", {}),
        ("a.ts", {"muxrate": "2000000"}),
    ],
)
def test_healthy_container_layouts_report_no_damage(get_clip, tmp_path, name, muxer):
    path = copy_stream(get_clip("mp4"), tmp_path / name, **muxer)
    assert read_checksums(path) == read_checksums(get_clip("mp4"))


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg2video"])
@pytest.mark.parametrize("offset", ["0", "1.2", "3600"])
def test_joined_transport_streams_report_no_damage(get_clip, tmp_path, codec, offset):
    first = get_clip("ts", codec)
    images = [make_textured_image(index) for index in range(4)]
    second = write_yuv_clip(tmp_path / "2.ts", images, codec, output_ts_offset=offset)
    (tmp_path / "a.ts").write_bytes(first.read_bytes() + second.read_bytes())
    expected = read_checksums(first)[0] + read_checksums(second)[0]
    assert read_checksums(tmp_path / "a.ts") == (expected, None)
