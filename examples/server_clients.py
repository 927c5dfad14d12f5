"""Call the server by plain HTTP and with Triton's client.

Needs the extra `serve`, and `pip install "tritonclient[http]"`.
"""

import json
import subprocess
import sys
from urllib.request import urlopen

import numpy as np
import tritonclient.http as triton

from maskrt.media.images import sample_photos

MODEL = "usd-yolov4-tiny"
image_bytes = sample_photos()[0].read_bytes()


def segment_over_http(url: str) -> list[str]:
    with urlopen(f"{url}/segment", image_bytes) as response:
        return [instance["label"] for instance in json.load(response)["instances"]]


def segment_with_triton(url: str) -> list[str]:
    image = triton.InferInput("image", [1], "BYTES")
    image.set_data_from_numpy(np.array([image_bytes], object))
    with triton.InferenceServerClient(url.removeprefix("http://")) as client:
        return [label.decode() for label in client.infer(MODEL, [image]).as_numpy("labels")]


command = [sys.executable, "-m", "maskrt", "serve", "-m", MODEL, "--port", "0"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
    try:
        url = server.stdout.readline().split()[-1]  # it prints its address once it is ready
        print("HTTP:", segment_over_http(url))
        print("Triton:", segment_with_triton(url))
    finally:
        server.terminate()
