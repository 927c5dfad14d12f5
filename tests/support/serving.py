"""Servers on loopback, and plain clients for them."""

import http.client
import io
import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from maskrt.core.ray_cluster import MULTI_NODE_VARIABLE
from maskrt.serving.limits import Limits
from maskrt.serving.server import serving
from maskrt.serving.service import Service
from support.networks import make_red_box_image

TIMEOUT_SECONDS = 120


def encode_image(pixels, image_format="PNG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def make_red_box_png(right=50):
    """Return a PNG in which the red-box bundle detects the box (10, 20, right, 61)."""
    return encode_image(make_red_box_image(96, 128, (10, 20, right, 61)))


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.01)


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def parse_json(self):
        return json.loads(self.body)

    @property
    def box(self):
        assert self.status == 200, self.body
        return self.parse_json()["instances"][0]["box"]


def read_response(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return Response(response.status, response.headers, response.read())


class Client:
    def __init__(self, url, headers=None):
        self.port = urlsplit(url).port
        self.headers = headers or {}
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.address}"

    def __call__(self, path, body=None, headers=None):
        """Send a GET, or a POST if there is a `body`. A list body is sent in chunks."""
        connection = http.client.HTTPConnection(self.address, timeout=TIMEOUT_SECONDS)
        try:
            method = "GET" if body is None else "POST"
            connection.request(method, path, body, self.headers | (headers or {}))
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())
        finally:
            connection.close()

    def open_socket(self):
        return socket.create_connection(("127.0.0.1", self.port), TIMEOUT_SECONDS)

    def start_request(self, body, length=None, query="", **extra_headers):
        """Send `body` to /segment and return the socket. `length` may exceed len(body)."""
        headers = self.headers | {"Host": self.address, "Content-Length": length or len(body)}
        lines = "".join(f"{name}: {value}\r\n" for name, value in (headers | extra_headers).items())
        connection = self.open_socket()
        connection.sendall(f"POST /segment{query} HTTP/1.1\r\n{lines}\r\n".encode() + body)
        return connection

    def get_samples(self):
        families = text_string_to_metric_families(self("/metrics").body.decode())
        return [sample for family in families for sample in family.samples]

    def get_metric(self, name, **labels):
        matching_samples = (sample for sample in self.get_samples() if sample.name == name)
        return sum(
            sample.value for sample in matching_samples if labels.items() <= sample.labels.items()
        )


@contextmanager
def run_server(model, access=None, workers=1, **limits):
    """Run a server in this process, and yield a client that also exposes the `service`."""
    service = Service("red-box", Limits(**limits))
    with serving(service, access) as url:
        service.load(model, device="cpu", workers=workers)
        client = Client(url)
        client.service = service
        yield client


class BlockingPipeline:
    """Wraps a single-worker server's pipeline: records batch sizes, blocks on `release_event`."""

    def __init__(self, client):
        self._model = client.service.get_batcher().model
        self._pipeline = self._model.pipeline
        self.batch_sizes = []
        self.release_event = threading.Event()
        self.failing_width = None

    def __getattr__(self, name):
        return getattr(self._pipeline, name)

    def __call__(self, images, *options):
        self.batch_sizes.append(len(images))
        assert self.release_event.wait(TIMEOUT_SECONDS)
        if any(image.shape[1] == self.failing_width for image in images):
            raise MemoryError("at /a/private/path")
        return self._pipeline(images, *options)

    def __enter__(self):
        self._model.pipeline = self
        return self

    def __exit__(self, *error):
        self.release_event.set()
        self._model.pipeline = self._pipeline


@contextmanager
def run_serve_command(*arguments, key):
    """Run `maskrt serve` in a subprocess, and yield it with a client once the server is ready."""
    argv = [sys.executable, "-m", "maskrt", "serve", "--port", "0", *map(str, arguments)]
    environment = os.environ | {"MASKRT_API_KEY": key}
    environment.pop(MULTI_NODE_VARIABLE, None)  # the command must set it itself
    with subprocess.Popen(
        argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment
    ) as process:
        try:
            process.output = ""
            while not (text := process.stdout.readline()).startswith("Serving"):
                assert text, process.output
                process.output += text
            yield process, Client(text.split()[-1], {"Authorization": f"Bearer {key}"})
        finally:
            process.terminate()
