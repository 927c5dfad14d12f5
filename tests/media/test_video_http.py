"""Recordings and live streams from a loopback HTTP server."""

import re
import threading
import time
import zlib
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

import cv2
import pytest

from maskrt.media.video import inputs
from maskrt.media.video.reader import read_frames
from maskrt.media.video.sources import parse_sources
from support.clips import make_numbered_image, make_textured_image, write_clip, write_yuv_clip
from support.damage import read_checksums


@contextmanager
def serve_responses(handle_request):
    """Yield the URL of a server that passes each request's handler to `handle_request`."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.close_connection = True
            with suppress(ConnectionError):
                handle_request(self)

        def send_head(self, status, headers):
            self.send_response_only(status)
            for name, value in ({"Connection": "close"} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/video"
        finally:
            server.shutdown()


def send_file(request, data, mode):
    if mode == "ranges":
        start = int(re.search(r"\d+", request.headers.get("Range", "0"))[0])
        content_range = f"bytes {start}-{len(data) - 1}/{len(data)}"
        request.send_head(
            206, {"Content-Range": content_range, "Content-Length": len(data) - start}
        )
        data = data[start:]
    elif mode == "chunked":
        request.send_head(200, {"Transfer-Encoding": "chunked"})
        data = b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data)
    else:
        request.send_head(200, {"Content-Length": len(data)} if mode == "length" else {})
    request.wfile.write(data)


def read_url(url, max_frames):
    with closing(read_frames(parse_sources([url])[0], threading.Event())) as frames:
        return list(islice(frames, max_frames))


@pytest.fixture(scope="module")
def textured_images():
    return [make_textured_image(index, 192, 256) for index in range(12)]


@pytest.mark.parametrize(
    ("name", "codec", "muxer"),
    [
        ("index_last.mp4", "libx264", {}),
        ("fragments.mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
        ("no_duration.webm", "libvpx", {"live": "1"}),
        ("a.ts", "libx264", {}),
        ("a.h264", "libx264", {}),
    ],
)
def test_finite_video_gives_every_frame_once(tmp_path, textured_images, name, codec, muxer):
    path = write_yuv_clip(tmp_path / name, textured_images, codec, **muxer)
    data = path.read_bytes()
    if name == "index_last.mp4":  # more than FFmpeg buffers must lie between data and index
        index_start = data.rindex(b"moov") - 4
        padding = (1 << 20).to_bytes(4, "big") + b"free" + bytes((1 << 20) - 8)
        data = data[:index_start] + padding + data[index_start:]
    expected, _ = read_checksums(path)
    for mode in ("ranges", "length", "chunked", "close"):
        with serve_responses(lambda request, mode=mode: send_file(request, data, mode)) as url:
            frames = read_url(url, 13)
        assert [zlib.crc32(frame.pixels) for frame in frames] == expected, mode
        assert frames[-1].last and not frames[-1].live, mode


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.h264"])
def test_interrupted_download_is_reported(tmp_path, textured_images, name):
    muxer = {"movflags": "faststart"} if name == "a.mp4" else {}
    path = write_yuv_clip(tmp_path / name, textured_images * 2, **muxer)
    data = path.read_bytes()

    def handle_request(request):
        request.send_head(200, {"Content-Length": len(data)})
        request.wfile.write(data[: len(data) * 2 // 3 // 188 * 188])

    with serve_responses(handle_request) as url:
        actual, error = read_checksums(url)
    assert "damaged at" in error and 8 <= len(actual) < 24
    assert actual[:8] == read_checksums(path)[0][:8]


def test_hole_is_reported_as_for_a_file(tmp_path, textured_images):
    path = write_yuv_clip(tmp_path / "a.webm", textured_images * 2, "libvpx")
    data = path.read_bytes()
    path.write_bytes(data := data[: len(data) // 2] + data[len(data) // 2 + 999 :])
    with serve_responses(lambda request: send_file(request, data, "length")) as url:
        actual, error = read_checksums(url)
    expected, file_error = read_checksums(path)
    assert (actual, error.replace(url, str(path))) == (expected, file_error)


def test_multipart_camera_reconnects():
    def handle_request(request):
        request.send_head(200, {"Content-Type": "multipart/x-mixed-replace;boundary=frame"})
        for index in range(5):
            jpeg = cv2.imencode(".jpg", make_numbered_image(index))[1].tobytes()
            header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
            request.wfile.write(header % len(jpeg) + jpeg + b"\r\n")

    with serve_responses(handle_request) as url:
        frames = read_url(url, 8)
    assert [(frame.index, frame.live) for frame in frames] == [(n, True) for n in range(8)]


def test_transport_stream_at_real_time_reconnects(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "GRACE_SECONDS", 0.0)
    data = write_clip(tmp_path / "a.ts", 50).read_bytes()
    split = len(data) * 4 // 5 // 188 * 188
    requests = []

    def handle_request(request):
        requests.append(request)
        request.send_head(200, {})
        request.wfile.write(data[:split])
        if len(requests) == 1:
            time.sleep(1.6)  # the duration of the 40 frames that were sent
        request.wfile.write(data[split:])

    with serve_responses(handle_request) as url:
        frames = read_url(url, 60)
    assert len(frames) == 60 and len(requests) == 2 and all(frame.live for frame in frames)


def test_live_playlist_is_not_replayed_after_it_ends(tmp_path):
    segment = write_clip(tmp_path / "a.ts", 10).read_bytes()
    requests = []
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:0.4,\na.ts\n"

    def handle_request(request):
        requests.append(request)
        current = playlist + b"#EXT-X-ENDLIST\n" * (len(requests) > 1)
        send_file(request, segment if request.path.endswith(".ts") else current, "length")

    with serve_responses(handle_request) as url:
        frames = read_url(f"{url}.m3u8", 11)
    assert [frame.live for frame in frames] == [True] * 10
