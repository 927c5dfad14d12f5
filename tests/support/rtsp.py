"""A real RTSP camera on loopback: mediamtx, and a thread that publishes to it."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import suppress
from fractions import Fraction

import av
import pytest

from support.clips import make_numbered_image

PASSWORD = "s3cr@t#pw!"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


class Camera:
    def __init__(self, directory):
        if not shutil.which("mediamtx"):
            fail_or_skip = pytest.fail if os.environ.get("MASKRT_TESTS_NEED_DATA") else pytest.skip
            fail_or_skip("needs mediamtx on PATH")
        self.port = find_free_port()
        self.directory = directory
        self.name = f"rtsp://127.0.0.1:{self.port}/cam"
        self.url = self.name.replace("//", f"//viewer:{PASSWORD}@")
        users = [
            {"user": "viewer", "pass": PASSWORD, "permissions": [{"action": "read"}]},
            {"user": "camera", "pass": "camera", "permissions": [{"action": "publish"}]},
        ]
        settings = {
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            "authInternalUsers": users,
            "paths": {"cam": {}},
            **dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False),
        }
        (directory / "mediamtx.yml").write_text(json.dumps(settings))

    def start(self, size=(96, 128)):
        log = self.directory / "mediamtx.log"
        with log.open("w") as file:
            self._server = subprocess.Popen(
                ["mediamtx"],
                cwd=self.directory,
                env=os.environ | {"MTX_MOQ": "no"},  # a listener that not every release has
                stdout=file,
                stderr=file,
            )
        try:
            wait_until(lambda: "[RTSP]" in log.read_text() or self._server.poll() is not None)
            assert self._server.poll() is None, log.read_text()
            self._publisher = threading.Thread(
                target=self._publish_frames, args=[size], daemon=True
            )
            self._publisher.start()
            wait_until(lambda: "is publishing" in log.read_text())
        except BaseException:
            self._server.kill()
            raise

    def kill(self):
        self._server.kill()
        self._server.wait()
        self._publisher.join()

    def _publish_frames(self, size):
        """Publish 50 frames per second until the server exits."""
        url = self.name.replace("//", "//camera:camera@")
        options = {"rtsp_transport": "tcp"}
        with suppress(av.FFmpegError), av.open(url, "w", "rtsp", options=options) as container:
            stream = container.add_stream(
                "libx264", 50, {"tune": "zerolatency", "g": "10", "crf": "10"}
            )
            stream.codec_context.height, stream.codec_context.width = size
            start_time = time.monotonic()
            index = 0
            while self._server.poll() is None:
                frame = av.VideoFrame.from_ndarray(make_numbered_image(index, *size), "rgb24")
                frame.pts = index
                frame.time_base = Fraction(1, 50)
                container.mux(stream.encode(frame))
                index += 1
                time.sleep(max(start_time + index / 50 - time.monotonic(), 0))
