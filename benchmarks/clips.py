"""Generates longer or higher-resolution videos from a short clip."""

from itertools import islice
from pathlib import Path

import av


def write_resized_clip(clip: Path, path: Path, frame_count: int, height: int | None) -> Path:
    """Encode the first `frame_count` frames at `height`, with typical camera settings."""
    with av.open(clip) as source, av.open(path, "w") as output:
        video = source.streams.video[0]
        stream = output.add_stream(
            "libx264", video.average_rate, {"preset": "veryfast", "crf": "20"}
        )
        source_codec = video.codec_context
        output_codec = stream.codec_context
        output_codec.height = height or source_codec.height
        output_codec.width = 2 * round(
            source_codec.width * output_codec.height / source_codec.height / 2
        )
        for frame in islice(source.decode(video), frame_count):
            frame.pict_type = 0  # let the encoder choose the frame type
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return path


def write_looped_clip(clip: Path, path: Path, frame_count: int) -> Path:
    """Repeat `clip` until the output has at least `frame_count` frames."""
    with av.open(clip) as source, av.open(path, "w") as output:
        video = source.streams.video[0]
        stream = output.add_stream_from_template(video)
        for repetition in range(-(-frame_count // video.frames)):
            source.seek(0)
            for packet in source.demux(video):
                if packet.size:
                    packet.pts += repetition * video.duration
                    packet.dts += repetition * video.duration
                    packet.stream = stream
                    output.mux(packet)
    return path
