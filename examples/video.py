"""Segment each frame of a video: python examples/video.py [FILE, URL or CAMERA NUMBER]"""

import sys

import av
import numpy as np
from PIL import Image

import maskrt
from maskrt.media.images import sample_photos


def make_clip(path: str) -> str:
    """Write a slow pan across a sample image."""
    image = np.asarray(Image.open(sample_photos()[0]).resize((400, 400)))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=10)
        stream.codec_context.width, stream.codec_context.height = 320, 400
        for left in range(0, 80, 10):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image[:, left : left + 320])))
        container.mux(stream.encode())
    return path


model = maskrt.load()
source = sys.argv[1] if len(sys.argv) > 1 else make_clip("pan.mp4")
for frame in maskrt.stream(model, source):
    labels = frame.instances.labels
    areas = frame.instances.masks.areas()
    print(f"frame {frame.index} at {frame.time:.1f} s: {labels}, areas {areas}")
Image.fromarray(frame.plot()).save("last-frame.jpg")
