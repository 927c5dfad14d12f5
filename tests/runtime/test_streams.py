import re
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import av
import numpy as np
import pytest

import maskrt
from maskrt.media.images import read_image, sample_photos
from maskrt.media.video import decoder
from maskrt.runtime.model import Model
from support.clips import infer_frame_index, make_numbered_image, write_clip
from support.networks import make_colour_mdnn
from support.rtsp import PASSWORD, Camera, find_free_port, wait_until


@pytest.fixture(autouse=True)
def list_stream_threads():
    """Yield a function that lists the maskrt threads this test started. None may outlive it."""
    before = set(threading.enumerate())

    def list_new_threads():
        return [
            thread
            for thread in {*threading.enumerate()} - before
            if thread.name.startswith("maskrt-")
        ]

    yield list_new_threads
    wait_until(lambda: not list_new_threads())


@pytest.fixture
def model(red_box_bundle):
    return maskrt.load(red_box_bundle)


@pytest.fixture
def camera(tmp_path):
    camera = Camera(tmp_path)
    camera.start()
    yield camera
    camera.kill()


def get_detected_index(frame):
    return infer_frame_index(frame.instances.boxes[0], frame.image.shape[1])


def test_a_file_gives_each_frame_with_its_own_result(model, tmp_path):
    path = write_clip(tmp_path / "a.mp4", 40)
    frames = list(maskrt.stream(model, path))
    assert [(f.source, f.index, get_detected_index(f), f.dropped) for f in frames] == [
        (str(path), n, n, 0) for n in range(40)
    ]
    assert all(f.instances.records() == model(f.image).records() for f in frames)
    assert frames[5].time == pytest.approx(0.2) and (frames[5].plot() != frames[5].image).any()


def test_sources_are_batched_together_and_continue_after_one_fails(
    red_box_bundle, tmp_path, monkeypatch
):
    model = maskrt.load(red_box_bundle, batch_size=3)
    batches = []
    call = Model.predict_batch

    def call_with_delay(model, images, options):
        batches.append({image.shape for image in images})
        time.sleep(0.01)
        return call(model, images, options)

    monkeypatch.setattr(Model, "predict_batch", call_with_delay)
    paths = [write_clip(tmp_path / f"{n}.mp4", 20, (96 * n, 128 * n)) for n in (1, 2, 1, 3)]
    paths += [write_clip(tmp_path / f"more{n}.mp4", 20) for n in range(3)]
    indices_by_source = {str(path): [] for path in paths}
    with pytest.raises(maskrt.MaskrtError, match=r"absent\.mp4"):
        for frame in maskrt.stream(model, [tmp_path / "absent.mp4", *paths]):
            indices_by_source[frame.source].append(get_detected_index(frame))
    assert list(indices_by_source.values()) == [list(range(20))] * 6
    assert max(map(len, batches)) > 1


def test_file_read_ahead_is_bounded(model, tmp_path, monkeypatch, list_stream_threads):
    decoded = []
    convert = decoder.convert_to_rgb
    monkeypatch.setattr(decoder, "convert_to_rgb", lambda *a: decoded.append(0) or convert(*a))
    with maskrt.stream(model, write_clip(tmp_path / "a.mp4", 100)) as frames:
        next(frames)
        time.sleep(0.3)
    assert len(decoded) < 12 and not list_stream_threads()


@pytest.mark.parametrize("stride", [3, np.int64(5), 100])
def test_frame_stride_converts_only_the_selected_frames(model, tmp_path, monkeypatch, stride):
    path = write_clip(tmp_path / "a.mp4", 11)
    converted = []
    convert = decoder.convert_to_rgb
    monkeypatch.setattr(decoder, "convert_to_rgb", lambda *a: converted.append(0) or convert(*a))
    frames = list(maskrt.stream(model, path, frame_stride=stride))
    assert [(f.index, get_detected_index(f), f.time, f.dropped) for f in frames] == [
        (n, n, pytest.approx(n / 25), 0) for n in range(0, 11, stride)
    ]
    assert len(converted) == len(frames)


def test_leaving_the_loop_ends_the_threads(model, tmp_path, list_stream_threads):
    path = write_clip(tmp_path / "a.mp4", 100)
    frames = maskrt.stream(model, path)  # this reference prevents garbage collection
    with pytest.raises(ZeroDivisionError):
        for frame in frames:
            assert list_stream_threads()
            frame.index / 0
    assert not list_stream_threads()
    for _ in maskrt.stream(model, path):
        break
    next(maskrt.stream(model, path))
    assert not list_stream_threads()


def test_model_error_propagates_to_the_caller(model, tmp_path, monkeypatch):
    monkeypatch.setattr(Model, "predict_batch", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(maskrt.stream(model, write_clip(tmp_path / "a.mp4")))


@pytest.mark.parametrize("stage", ["decoder", "model"])
def test_memory_error_ends_only_its_source(red_box_bundle, tmp_path, monkeypatch, stage):
    model = maskrt.load(red_box_bundle, batch_size=2)
    small = write_clip(tmp_path / "a.mp4", 30)
    large = write_clip(tmp_path / "b.mp4", 30, (192, 256))
    convert = decoder.convert_to_rgb
    call = Model.predict_batch

    def check_memory(image):
        if len(image) == 192 and image[80, :20, 0].max() < 160:  # from the sixth frame on
            raise MemoryError
        return image

    if stage == "decoder":
        monkeypatch.setattr(decoder, "convert_to_rgb", lambda *a: check_memory(convert(*a)))
    else:
        monkeypatch.setattr(
            Model,
            "predict_batch",
            lambda m, xs, options: call(m, [*map(check_memory, xs)], options),
        )
    indices = {str(small): [], str(large): []}
    with pytest.raises(maskrt.MaskrtError, match=r"b\.mp4: out of memory"):
        for frame in maskrt.stream(model, [large, small]):
            indices[frame.source].append(frame.index)
    assert indices == {str(small): list(range(30)), str(large): list(range(5))}


def test_invalid_arguments_are_rejected(model):
    for arguments, options in [
        (("a.mp4", model), {}),
        ((model, []), {}),
        ((model, None), {}),
        ((model, "a.mp4"), {"reconnect_timeout": -1}),
        *(((model, "a.mp4"), {"frame_stride": value}) for value in (0, -1, 1.5, "2", None)),
        ((model, "a.mp4"), {"track": "bytetrack.yaml"}),
    ]:
        with pytest.raises(maskrt.MaskrtError, match=r"expected|must be"):
            maskrt.stream(*arguments, **options)


def test_a_recording_behind_a_url_keeps_every_frame_and_ends(model, tmp_path):
    write_clip(tmp_path / "clip.mp4", 40, movflags="faststart")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/clip.mp4"
            frames = list(maskrt.stream(model, f"{url}?token=secret"))
        finally:
            server.shutdown()
    assert [(get_detected_index(f), f.arrived) for f in frames] == [(n, None) for n in range(40)]
    assert all(re.fullmatch(rf"{url}#[0-9a-f]{{12}}", frame.source) for frame in frames)


def test_camera_index_opens_the_v4l2_device(model, monkeypatch):
    """FFmpeg's test device replaces the camera driver."""
    opened = []
    open_device = av.open

    def open_test_device(address, format, **options):
        opened.append((address, format))
        return open_device("color=red:s=128x96:r=50,realtime", format="lavfi", **options)

    monkeypatch.setattr(av, "open", open_test_device)
    monkeypatch.setattr("sys.platform", "linux")
    with maskrt.stream(model, 2) as frames:
        frame = next(frames)
    assert opened == [("/dev/video2", "v4l2")]
    assert (frame.source, frame.instances.boxes.tolist()) == ("camera:2", [[0, 0, 128, 96]])
    assert frame.arrived == pytest.approx(time.time(), abs=60)


def test_slow_consumer_gets_recent_frames_and_a_dropped_count(model, camera):
    frames = []
    for frame in maskrt.stream(model, camera.url, frame_stride=2):
        frames.append(frame)
        if len(frames) == 4:
            break
        time.sleep(0.5)
    assert frames[-1].dropped == frames[-1].index / 2 - 3
    assert frames[-1].index - frames[0].index > 30
    # Each is the frame that the camera sent at that index.
    assert len({(get_detected_index(frame) - frame.index) % 40 for frame in frames}) == 1


def test_restarted_camera_is_reconnected_at_a_new_size(model, camera, tmp_path, caplog):
    frames = []
    clip = write_clip(tmp_path / "a.mp4", 30)

    def consume_frames():
        for frame in maskrt.stream(model, [camera.url, clip]):
            frames.append(frame)
            if sum(f.image.shape[0] == 192 for f in frames) == 10:
                return

    def list_live_frames():
        return [frame for frame in frames if frame.source == camera.name]

    consumer = threading.Thread(target=consume_frames, daemon=True)
    consumer.start()
    wait_until(lambda: len(list_live_frames()) >= 10)
    camera.kill()
    wait_until(lambda: "retrying in 1 s" in caplog.text)
    camera.start((192, 256))
    consumer.join(60)
    assert not consumer.is_alive() and len(frames) - len(list_live_frames()) == 30
    before, after = ([f for f in list_live_frames() if f.image.shape[0] == h] for h in (96, 192))
    assert list_live_frames() == before + after and after[0].time - before[-1].time > 0.5
    assert all(a.index < b.index and a.time < b.time for a, b in pairwise(list_live_frames()))
    for part in (before, after):  # nothing was repeated or concealed
        assert len({(get_detected_index(frame) - frame.index) % 40 for frame in part}) == 1
        for frame in part:
            expected = make_numbered_image(get_detected_index(frame), *frame.image.shape[:2])
            assert np.abs(frame.image - expected.astype(int)).mean() < 3
    assert camera.name in caplog.text and PASSWORD[:4] not in caplog.text


def test_rejected_password_is_reported_and_redacted(model, camera):
    url = camera.url.replace("s3cr", "wr0ng")
    with pytest.raises(maskrt.MaskrtError, match="password was rejected") as caught:
        list(maskrt.stream(model, url))
    assert "wr0ng" not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


@pytest.mark.parametrize(("reconnect_timeout", "retried"), [(None, False), (0.6, True)])
def test_unreachable_camera_is_retried_only_with_reconnect_timeout(
    model, caplog, reconnect_timeout, retried
):
    with pytest.raises(maskrt.MaskrtError, match="refused"):
        list(
            maskrt.stream(
                model,
                f"rtsp://127.0.0.1:{find_free_port()}/cam",
                reconnect_timeout=reconnect_timeout,
            )
        )
    assert ("retrying" in caplog.text) == retried


@pytest.mark.parametrize("kind", ["usd", "mdnn"])
def test_concurrent_calls_match_sequential_results(model, kind):
    if kind == "mdnn":
        model = Model(make_colour_mdnn())
    images = [make_numbered_image(n, 96 + n, 128 + n) for n in range(20)]
    images += map(read_image, sample_photos())
    sequential_results = [model(image).records() for image in images]
    with ThreadPoolExecutor(8) as pool:
        concurrent_results = list(pool.map(lambda image: model(image).records(), images * 4))
    assert concurrent_results == sequential_results * 4 and sum(map(len, sequential_results)) >= 20
