"""Generated video clips, in which the position of a red box encodes the frame index."""

from fractions import Fraction
from threading import Event

import av
import cv2
import numpy as np

from maskrt import MaskrtError
from maskrt.media.video.reader import read_frames
from maskrt.media.video.sources import parse_sources
from support.networks import make_red_box_image


def get_frame_box(index):
    left = 2 * (index % 40)
    return [left, 20, left + 30, 60]


def make_numbered_image(index, height=96, width=128):
    """Return frame `index`. Other sizes have the same content, scaled."""
    scale = np.array([width / 128, height / 96] * 2)
    return make_red_box_image(height, width, np.rint(get_frame_box(index) * scale).astype(int))


def infer_frame_index(box, width=128):
    return round(box[0] * 128 / width / 2)


def write_clip(
    path,
    frame_count=12,
    size=(96, 128),
    timestamps_ms=None,
    codec="libx264",
    configure_stream=None,
    make_image=None,
    **muxer,
):
    """Without `timestamps_ms`, write `frame_count` frames at 25 frames per second."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w", options=muxer) as container:
        stream = container.add_stream(codec, 25, {"crf": "10"} if codec == "libx264" else {})
        stream.codec_context.height, stream.codec_context.width = size
        stream.codec_context.pix_fmt = "yuv444p" if size[0] % 2 else "yuv420p"
        time_base = stream.codec_context.time_base = Fraction(1, 1000 if timestamps_ms else 25)
        if configure_stream:
            configure_stream(stream)
        for index, pts in enumerate(timestamps_ms or range(frame_count)):
            frame = av.VideoFrame.from_ndarray(
                (make_image or make_numbered_image)(index, *size), "rgb24"
            )
            if stream.codec_context.colorspace == 1:
                frame = frame.reformat(format=stream.codec_context.pix_fmt, dst_colorspace="ITU709")
            frame.pts = pts
            frame.time_base = time_base
            mux_packets(container, stream.encode(frame), 40 if timestamps_ms else 1)
        mux_packets(container, stream.encode(), 40 if timestamps_ms else 1)
    return path


def mux_packets(container, packets, duration):
    for packet in packets:
        packet.duration = duration
        container.mux(packet)


def decode_with_opencv(path):
    """Return the timestamps and RGB frames, decoded by OpenCV's own build of FFmpeg."""
    video = cv2.VideoCapture(str(path))
    times = []
    frames = []
    while (frame := video.read()[1]) is not None:
        times.append(video.get(cv2.CAP_PROP_POS_MSEC) / 1000)
        frames.append(frame[..., ::-1])
    video.release()
    return times, frames


# The luma weights (Kr, Kb) and the H.273 code of each matrix.
MATRICES = {"bt601": (0.299, 0.114, 6), "bt709": (0.2126, 0.0722, 1), "bt2020": (0.2627, 0.0593, 9)}
ENCODER_OPTIONS = {
    "libx264": {"preset": "veryfast"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=none:frame-threads=1"},
    "libvpx": {"deadline": "realtime"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8"},
    "libsvtav1": {"preset": "12"},
}


def convert_to_yuv420(rgb, matrix, full_range):
    """The standard's own equations, so that no test takes its expected colours from FFmpeg."""
    red_weight, blue_weight, _ = MATRICES[matrix]
    rgb = rgb.astype(np.float32) / 255
    luma = rgb @ np.float32([red_weight, 1 - red_weight - blue_weight, blue_weight])
    u = (rgb[::2, ::2, 2] - luma[::2, ::2]) / (2 - 2 * blue_weight)
    v = (rgb[::2, ::2, 0] - luma[::2, ::2]) / (2 - 2 * red_weight)
    luma, chroma_scale = (255 * luma, 255) if full_range else (16 + 219 * luma, 224)
    samples = np.concatenate([luma, 128 + chroma_scale * u, 128 + chroma_scale * v], axis=None)
    return samples.round().clip(0, 255).astype(np.uint8).reshape(-1, rgb.shape[1])


def write_yuv_clip(
    path, images, codec="libx264", matrix="bt601", full_range=False, tagged=False, **muxer
):
    """Encode RGB `images` with `matrix`, which the file states only if `tagged`."""
    with av.open(f"file:{path}", "w", options=muxer) as container:
        stream = container.add_stream(codec, 25, dict(ENCODER_OPTIONS.get(codec, {})))
        context = stream.codec_context
        context.height, context.width = images[0].shape[:2]
        context.pix_fmt = "yuv420p"
        context.gop_size = 10
        context.thread_count = 1
        context.bit_rate = 300_000
        context.colorspace = MATRICES[matrix][2] if tagged else 2
        context.color_range = 2 if full_range else 1 if tagged else 0
        for index, image in enumerate(images):
            samples = convert_to_yuv420(image, matrix, full_range)
            frame = av.VideoFrame.from_ndarray(samples, "yuv420p")
            frame.colorspace = context.colorspace
            frame.color_range = context.color_range
            frame.pts = index
            frame.time_base = Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def make_textured_image(index, height=96, width=128):
    """The numbered box over moving green and blue noise, so that every packet carries data."""
    noise = np.random.default_rng(0).integers(60, 200, (height // 4, width // 4, 3), np.uint8)
    noise[..., 0] = 40
    background = np.roll(cv2.resize(noise, (width, height)), 3 * index, axis=0)
    image = make_numbered_image(index, height, width)
    return np.where(image[..., :1] == 255, image, background)


def read_until_error(path, device="cpu"):
    """Return the frames of a file or URL, and the message of the error after them or None."""
    frames = []
    try:
        for frame in read_frames(parse_sources([path])[0], Event(), device=device):
            frames.append(frame)
    except MaskrtError as error:
        return frames, str(error)
    return frames, None
