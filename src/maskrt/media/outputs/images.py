"""The output files of an image or a frame: their names and their contents."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from maskrt.media.cutouts import extract_cutouts
from maskrt.media.image_formats.jpeg import MAX_JPEG_SIDE, encode_jpeg
from maskrt.media.image_formats.png import encode_png
from maskrt.media.images import ImageLike, downscale_image, read_icc_profile, read_image, read_rgba
from maskrt.media.outputs.results import Line
from maskrt.media.visualization import draw_on_copy

if TYPE_CHECKING:
    from maskrt.instances import Instances

# Each kind's key in results.jsonl, and its suffix. Cut-outs are a directory: 1.png, 2.png ...
IMAGE_SUFFIXES = {"overlay": ".overlay.jpg", "label_map": ".labels.png", "cutouts": ".cutouts"}
# A video's overlay is a video, and its other files are in one directory, named by frame index.
VIDEO_SUFFIX = ".overlay.mp4"
FRAMES_SUFFIX = ".frames"


def encode_outputs(
    image: ImageLike, instances: Instances, names: Mapping[str, str], source: bytes = b""
) -> dict[str, bytes]:
    """Return the content, by file name, of each kind of output in `names`.

    `source` is the file that `image` was decoded from, for its ICC profile and its alpha.
    A ReducedImage is decoded at full size only if an output shows its pixels.
    """
    files = {}
    if instances.masks and "cutouts" in names:
        image = read_image(image)
        icc_profile = read_icc_profile(source) if source else b""
        cutouts = extract_cutouts(image, instances.masks, read_rgba(source) if source else None)
        cutout_names = _list_cutout_names(names["cutouts"], len(instances))
        for name, (left, top, pixels) in zip(cutout_names, cutouts, strict=True):
            files[name] = encode_png(pixels, icc_profile, {"offset": f"{left},{top}"})
    if "overlay" in names:
        files[names["overlay"]] = encode_overlay(image, instances, source)
    if instances.masks is not None and "label_map" in names:
        files[names["label_map"]] = encode_png(instances.masks.label_map())
    return files


def encode_overlay(image: ImageLike, instances: Instances, source: bytes = b"") -> bytes:
    """Return a JPEG, with the ICC profile of the file `source`."""
    pixels = draw_on_copy(image, instances)
    if max(instances.size) > MAX_JPEG_SIDE:
        pixels = np.asarray(downscale_image(Image.fromarray(pixels), MAX_JPEG_SIDE))
    return encode_jpeg(pixels, read_icc_profile(source) if source else b"")


def list_output_files(line: Line) -> Iterator[tuple[str, str, str]]:
    """Yield the kind, name and stem of each file and directory that `line` refers to.

    The stem is empty for an entry within another of them.
    """
    is_video = "time" in line
    for kind, suffix in IMAGE_SUFFIXES.items():
        if is_video and kind == "overlay":
            suffix = VIDEO_SUFFIX
        name = line.get(kind, "")
        # These names may be overwritten later, so each must be within the output directory.
        if not name.endswith(suffix) or (path := Path(name)).anchor or ".." in path.parts:
            continue
        directory = name.rpartition("/")[0]
        if is_video and kind != "overlay" and directory.endswith(FRAMES_SUFFIX):
            yield kind, directory, directory.removesuffix(FRAMES_SUFFIX)
            yield kind, name, ""
        else:
            yield kind, name, name.removesuffix(suffix)
        if kind == "cutouts":
            for cutout_name in _list_cutout_names(name, len(line["instances"])):
                yield kind, cutout_name, ""


def _list_cutout_names(directory: str, count: int) -> list[str]:
    return [f"{directory}/{number}.png" for number in range(1, count + 1)]
