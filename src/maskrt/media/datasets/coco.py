"""COCO-format annotations, and the matching of their categories to a model's labels."""

from __future__ import annotations

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct

from maskrt.core.errors import MaskrtError, require_extra
from maskrt.core.files import StrPath, read_text
from maskrt.core.labels import normalize_class_name
from maskrt.core.progress import show_progress
from maskrt.media.images import check_size, open_image, read_image

log = logging.getLogger(__name__)

Id = int | str
_Point = tuple[float, float]


class ImageInfo(Struct, gc=False):
    id: Id
    file_name: str
    width: int
    height: int


class Category(Struct, gc=False):
    id: Id
    name: str


class Annotation(Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, ...] | None = None  # a tuple, to reduce garbage collection overhead
    area: float | None = None
    iscrowd: int | bool | None = 0
    # Left as text until needed: as Python lists, full COCO's polygons would take gigabytes.
    segmentation: Raw = Raw(b"null")


class CocoFile(Struct):
    images: list[ImageInfo]
    categories: list[Category]
    annotations: list[Annotation]


class _StatedImage(Struct, gc=False):
    id: Id
    file_name: str
    width: int | None
    height: int | None


class _StatedFile(Struct):
    images: list[_StatedImage]
    categories: list[Category]
    annotations: list[Annotation]


class _Rle(Struct):
    size: tuple[int, int]
    counts: str | list[int]


@dataclass(frozen=True)
class Dataset:
    directory: Path
    image_infos: list[ImageInfo]
    annotations: dict[Id, list[Annotation]]  # by image; only those of matched categories
    class_ids: dict[Id, int]  # by category

    def get_image_path(self, image_info: ImageInfo) -> Path:
        return self.directory / image_info.file_name

    def read(self, image_info: ImageInfo) -> np.ndarray:
        image = read_image(self.get_image_path(image_info))
        self.check_image_size(image_info, image.shape[:2])
        return image

    def check_images(self) -> None:
        for image_info in show_progress(self.image_infos, "Checking images", "images"):
            self.check_image(image_info)

    def check_image(self, image_info: ImageInfo) -> None:
        """Raise MaskrtError unless the image's header is readable and has the annotated size."""
        with open_image(self.get_image_path(image_info)) as header:
            size = header.height, header.width
            check_size(*size)
        self.check_image_size(image_info, size)

    def check_image_size(self, image_info: ImageInfo, size: tuple[int, ...]) -> None:
        """`size` is the upright image's (height, width)."""
        if size == (image_info.height, image_info.width):
            return
        advice = (
            "if the boxes ignore its EXIF rotation, remove that tag from the image; if they "
            "follow it, swap width and height in the annotations"
            if size == (image_info.width, image_info.height)
            else "it has been resized; use the images as they were annotated"
        )
        raise MaskrtError(
            f"{self.get_image_path(image_info)} is {size[1]}x{size[0]} when upright, but was "
            f"annotated as {image_info.width}x{image_info.height}: {advice}"
        )

    def select_classes(self, class_ids: Collection[int]) -> Dataset:
        selected = {key: value for key, value in self.class_ids.items() if value in class_ids}
        annotations = {
            image_id: [a for a in image_annotations if a.category_id in selected]
            for image_id, image_annotations in self.annotations.items()
        }
        if not any(annotations.values()):
            raise MaskrtError("the annotations have no object of the classes in `classes`")
        return Dataset(self.directory, self.image_infos, annotations, selected)

    @property
    def has_masks(self) -> bool:
        segmentations = (
            a.segmentation
            for annotations in self.annotations.values()
            for a in annotations
            if not a.iscrowd
        )
        return any(re.search(rb"\d", segmentation) for segmentation in segmentations)

    def check_masks(self) -> None:
        """Raise MaskrtError if objects have segmentations, but none of them gives a mask."""
        rles = (
            encode_annotation_rle(annotation, image_info)
            for image_info in self.image_infos
            for annotation in self.annotations[image_info.id]
            if not annotation.iscrowd
        )
        if self.has_masks and not any(rle and import_mask_tools().area(rle) for rle in rles):
            raise MaskrtError(
                "every segmentation in the annotations is malformed or empty; expected polygons "
                "[[x1, y1, x2, y2, x3, y3, ...]] in pixels, or RLE of the image's size. "
                "To use the boxes alone, remove the segmentation fields"
            )


def read_dataset(
    images: StrPath,
    annotations: StrPath,
    labels: Sequence[str] | None,
    mapping: Mapping[str, str] | None = None,
) -> Dataset:
    """`mapping` gives the label for a category's name; an empty label leaves the category out.

    With no `labels`, each category is a separate class.
    """
    file = parse_coco(read_text(annotations), Path(images), annotations)
    return build_dataset(file, images, annotations, labels, mapping)


def parse_coco(text: str | bytes, images: Path, source: StrPath) -> CocoFile:
    """Validate the text of `source`. Each `file_name` in the result exists below `images`."""
    try:
        file = msgspec.json.decode(text, type=_StatedFile, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise MaskrtError(f"{source} is not a COCO instances file: {error}") from error
    for kind, listed_ids, used_ids in (
        ("image", [image.id for image in file.images], {a.image_id for a in file.annotations}),
        ("category", [c.id for c in file.categories], {a.category_id for a in file.annotations}),
    ):
        if len(set(listed_ids)) < len(listed_ids):
            raise MaskrtError(f"{source} uses one {kind} id twice; ids must be unique")
        if unknown_ids := used_ids - set(listed_ids):
            raise MaskrtError(f"{source} uses {kind} id {unknown_ids.pop()!r} but does not list it")
    _locate_images(file.images, images, source)
    annotated_ids = {annotation.image_id for annotation in file.annotations}
    image_infos = []
    for image in file.images:
        width, height = image.width, image.height
        if not (width and height):
            if image.id in annotated_ids:
                raise MaskrtError(f"{source} has no width and height for {image.file_name}")
            # Label Studio states no size for an image that has no annotations.
            with open_image(images / image.file_name) as header:
                width, height = header.width, header.height
        image_infos.append(ImageInfo(image.id, image.file_name, width, height))
    return CocoFile(image_infos, file.categories, file.annotations)


def _locate_images(image_infos: Sequence[_StatedImage], directory: Path, source: StrPath) -> None:
    """Replace each `file_name` by the part of it that exists below `directory`."""
    original_names: dict[str, str] = {}
    missing_names = []
    for image_info in image_infos:
        name = image_info.file_name.replace("\\", "/")
        if (existing_name := find_path_suffix(directory, name, os.path.isfile)) is None:
            missing_names.append(name)
        elif original_names.setdefault(existing_name, name) != name:
            raise MaskrtError(
                f"{source} lists {original_names[existing_name]} and {name}, and both would be "
                f"{directory / existing_name}; pass the directory that file_name is relative to"
            )
        else:
            image_info.file_name = existing_name
    if missing_names:
        raise MaskrtError(
            f"{len(missing_names)} of the {len(image_infos)} images in {source} are missing, such "
            f"as {directory / missing_names[0]}; pass the directory that file_name is relative to"
        )


def find_path_suffix(directory: Path, name: str, exists: Callable[[str], bool]) -> str | None:
    """Drop leading directories from `name` until it exists relative to `directory`.

    Labelling tools write the paths of the machine that they ran on.
    """
    while name and not exists(os.path.join(directory, name)):  # noqa: PTH118 - pathlib is slower
        name = name.partition("/")[2]
    return name or None


def build_dataset(
    file: CocoFile,
    images: StrPath,
    source: StrPath,
    labels: Sequence[str] | None,
    mapping: Mapping[str, str] | None,
) -> Dataset:
    """Match the categories of `file`, which was read from `source`, to `labels`."""
    used_category_ids = {annotation.category_id for annotation in file.annotations}
    if labels is None:
        class_ids = {category.id: index for index, category in enumerate(file.categories)}
    else:
        class_ids = match_categories(file.categories, used_category_ids, labels, mapping or {})
    annotations_by_image: dict[Id, list[Annotation]] = {image.id: [] for image in file.images}
    for annotation in file.annotations:
        if annotation.category_id in class_ids:
            annotations_by_image[annotation.image_id].append(annotation)
    if not any(annotations_by_image.values()):
        suffix = "" if labels is None else " of this model's labels"
        raise MaskrtError(f"{source} has no annotations{suffix}")
    return Dataset(Path(images), file.images, annotations_by_image, class_ids)


def match_categories(
    categories: Sequence[Category],
    used_category_ids: set[Id],
    labels: Sequence[str],
    mapping: Mapping[str, str],
) -> dict[Id, int]:
    """Return class ids by category id. Categories are matched by name, never by position."""
    if unknown_names := set(mapping) - {category.name for category in categories}:
        raise MaskrtError(
            f"--map names {min(unknown_names)!r}, which is not a category in the annotations"
        )
    ids_by_label = defaultdict(list)
    ids_by_normalized_label = defaultdict(list)
    for class_id, label in enumerate(labels):
        ids_by_label[label].append(class_id)
        ids_by_normalized_label[normalize_class_name(label)].append(class_id)
    class_ids = {}
    unmatched = []
    for category in categories:
        name = mapping.get(category.name, category.name)
        if mapping.get(category.name) == "" or category.id not in used_category_ids:
            continue
        matches = ids_by_label[name] or ids_by_normalized_label[normalize_class_name(name)]
        if len(matches) > 1:
            raise MaskrtError(
                f"{name!r} matches classes {matches} of the model; give them distinct names"
            )
        if matches:
            class_ids[category.id] = matches[0]
        else:
            unmatched.append(name)
    if unmatched:
        raise MaskrtError(
            f"the model has no label for {_format_names(unmatched)} "
            f"(it has {_format_names(labels)}); "
            "pair each with --map CATEGORY=LABEL, or leave it out with --map CATEGORY="
        )
    if unused := [label for i, label in enumerate(labels) if i not in set(class_ids.values())]:
        log.info(
            "No annotations for %d of the model's labels: %s", len(unused), _format_names(unused)
        )
    return class_ids


def _format_names(names: Sequence[str]) -> str:
    suffix = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return ", ".join(map(repr, names[:8])) + suffix


def import_mask_tools() -> Any:
    with require_extra("eval"):
        from faster_coco_eval.core import mask
    return mask


def _normalize_polygons(segmentation: list[Any]) -> list[list[float]]:
    """Return [[x1, y1, ...], ...]. Some tools omit the outer list, or write [x, y] pairs."""
    if all(isinstance(item, float) or len(item) == 2 for item in segmentation):
        segmentation = [segmentation]
    polygons = [np.array(points, float).ravel() for points in segmentation]
    # An odd number of coordinates raises ValueError: the other parts would be a partial mask.
    return [points.reshape(-1, 2).ravel().tolist() for points in polygons if len(points) >= 6]


def parse_segmentation(
    segmentation: Raw, image_info: ImageInfo
) -> list[list[float]] | dict[str, Any] | None:
    """Return polygons or either kind of RLE, or None if the mask is missing or malformed."""
    size = (image_info.height, image_info.width)
    try:
        mask = msgspec.json.decode(
            segmentation, type=list[float | list[float | _Point]] | _Rle, strict=False
        )
        if isinstance(mask, list):
            polygons = _normalize_polygons(mask)
            # Rasterising takes memory in proportion to the polygon's perimeter.
            is_bounded = all(np.abs(points).max() <= 4 * max(size) for points in polygons)
            return polygons if polygons and is_bounded else None
        is_complete = isinstance(mask.counts, str) or (
            sum(mask.counts) == size[0] * size[1] and min(mask.counts) >= 0
        )
    except (msgspec.DecodeError, ValueError):
        return None
    is_valid = mask.size == size and mask.counts and is_complete
    return {"size": list(size), "counts": mask.counts} if is_valid else None


def encode_annotation_rle(annotation: Annotation, image_info: ImageInfo) -> dict[str, Any] | None:
    """Return the annotation's mask as compressed RLE, or None if it is missing or malformed."""
    tools = import_mask_tools()
    size = (image_info.height, image_info.width)
    check_size(*size)
    if (mask := parse_segmentation(annotation.segmentation, image_info)) is None:
        return None
    try:
        if isinstance(mask, list):
            return tools.merge(tools.frPyObjects(mask, *size))
        if isinstance(mask["counts"], list):
            return tools.frPyObjects(mask, *size)
        tools.decode(mask)  # raises if the runs overflow the image
    except (ValueError, RuntimeError):
        return None
    return mask
