"""Mask directories: binary saliency masks, and label maps with one value or colour per instance."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath
from maskrt.media.file_discovery import find_images
from maskrt.media.image_formats.header import Raster
from maskrt.media.images import decode_upright, open_image, read_image
from maskrt.media.pixels import convert_to_pil

MAX_LABEL_MAP_INSTANCES = 255
_MIN_INTERIOR_FRACTION = 0.3  # of a region's pixels, for it to count as solid


class LabelMap(NamedTuple):
    labels: np.ndarray  # (H, W) uint8; 0 is the background, and instances count from 1
    separate: bool  # False for a binary mask, whose 1 covers all of its objects


class ImageMaskPair(NamedTuple):
    image: Path
    mask: Path

    def read(self) -> tuple[np.ndarray, LabelMap]:
        return read_image(self.image), self.read_mask()

    def read_mask(self) -> LabelMap:
        """Read the mask, and check its size against the image's header."""
        label_map = read_label_map(self.mask)
        height, width = label_map.labels.shape
        with open_image(self.image) as header:
            image_size = f"{header.width}x{header.height}"
        if image_size != f"{width}x{height}":
            raise MaskrtError(
                f"{self.image} is {image_size} when upright, but its mask is {width}x{height}"
            )
        return label_map


def find_pairs(images: StrPath, masks: StrPath) -> list[ImageMaskPair]:
    """Pair each image with the mask whose stem is the image's, with or without `_mask`."""
    masks_by_name = defaultdict(list)
    for path, name in find_images([Path(masks)]):
        masks_by_name[name.with_suffix("")].append(path)
    image_names = dict(find_images([Path(images)]))
    if not image_names.keys().isdisjoint(
        path for paths in masks_by_name.values() for path in paths
    ):
        raise MaskrtError("the images and the masks must be in separate directories")
    pairs = []
    for path, name in image_names.items():
        mask_paths = (
            masks_by_name[name.with_suffix("")] + masks_by_name[name.with_name(f"{name.stem}_mask")]
        )
        if len(mask_paths) != 1:
            raise MaskrtError(
                f"expected one mask named {name.stem} in {masks}, found {len(mask_paths)}"
            )
        pairs.append(ImageMaskPair(path, mask_paths[0]))
    return pairs


def read_label_map(path: StrPath) -> LabelMap:
    """White on black, with hard or soft edges, is binary; any other mask labels instances."""
    with open_image(path) as header:
        is_lossy = header.format in ("JPEG", "AVIF", "HEIC")
        values, white = _extract_label_values(decode_upright(header), is_lossy)
    # Every level starts a run somewhere, and the starts are few enough to sort.
    flat = values.ravel()
    levels = np.union1d(flat[1:][flat[1:] != flat[:-1]], [0, flat[0]]).astype(values.dtype)
    if not is_lossy and _has_ignore_index(values, levels, white):
        values = np.where(values == white, 0, values)
        levels = levels[:-1]
        white = 0
    is_bright = white and levels[-1] > white / 2
    if is_lossy and not is_bright and len(levels) > 1:
        raise MaskrtError(
            f"{path} is dark and in a lossy format, which corrupts labels; save it as PNG"
        )
    if is_lossy or (
        is_bright and (len(levels) == 2 or not _has_solid_levels(np.searchsorted(levels, values)))
    ):
        return LabelMap((values > white / 2).view(np.uint8), False)
    if len(levels) - 1 > MAX_LABEL_MAP_INSTANCES:
        raise MaskrtError(
            f"{path} has {len(levels) - 1} values or colours, "
            f"and the limit is {MAX_LABEL_MAP_INSTANCES} "
            "instances; save label maps without smoothing or lossy compression"
        )
    return LabelMap(np.searchsorted(levels, values).astype(np.uint8), len(levels) > 1)


def _has_ignore_index(values: np.ndarray, levels: np.ndarray, white: int) -> bool:
    """Whether `white` marks unlabelled pixels among instance ids, and is not itself an object."""
    instance_ids = levels[1:-1]
    if white < 255 or levels[-1] != white or not len(instance_ids):
        return False
    # Grey levels that are spread for display, and soft edges, come closer to white than ids do.
    is_consecutive = instance_ids[-1] == len(instance_ids) < 250
    if not (is_consecutive or instance_ids[-1] < white / 4):
        return False
    # Noise in the background of a binary mask also has small values, but fills no area.
    is_instance = (values > 0) & (values < white)
    interior_area = np.count_nonzero(is_instance[:-1, :-1] & _find_interior(values))
    return bool(interior_area > _MIN_INTERIOR_FRACTION * np.count_nonzero(is_instance))


def _extract_label_values(image: Raster, is_lossy: bool) -> tuple[np.ndarray, int]:
    """Return one value per pixel (0 for background), and the value of white (0 if in colour)."""
    if isinstance(image, np.ndarray) and image.ndim == 3:
        image = convert_to_pil(image)
    if isinstance(image, np.ndarray) or image.mode[0] in "IF" or image.mode == "L":
        values = np.asarray(image).clip(0)
        is_normalized = values.dtype.kind == "f" and values.max() <= 1
        return values, 1 if is_normalized else 65535 if values.max() > 32767 else 255
    pixels = np.asarray(image.convert("RGBA"))
    colors = pixels[..., :3] * (pixels[..., 3:] > 127)  # transparent pixels are background
    if not colors.any() and pixels[..., 3].min() <= 127:  # a black silhouette
        return pixels[..., 3], 255
    max_chroma = np.ptp(colors, axis=2).max()  # JPEG compression adds some to a white mask
    if is_lossy or max_chroma == 0 or (max_chroma <= 24 and colors.max() > 230):
        return colors.max(axis=2), 255
    if image.mode == "P":  # PASCAL VOC's layout, where index 255 outlines the objects
        return np.asarray(image) % 255 * colors.any(axis=2), 0
    return colors @ np.array([1 << 16, 1 << 8, 1], np.int32), 0


def _has_solid_levels(labels: np.ndarray) -> bool:
    """Whether each level fills an area, as the levels of soft edges do not."""
    areas = np.bincount(labels.ravel())
    interior_areas = np.bincount(labels[:-1, :-1][_find_interior(labels)], minlength=len(areas))
    return bool((interior_areas[1:] > _MIN_INTERIOR_FRACTION * areas[1:]).all())


def _find_interior(labels: np.ndarray) -> np.ndarray:
    """Return whether each 2x2 block has one label, as an (H - 1, W - 1) array."""
    corner = labels[:-1, :-1]
    return (corner == labels[1:, :-1]) & (corner == labels[:-1, 1:]) & (corner == labels[1:, 1:])
