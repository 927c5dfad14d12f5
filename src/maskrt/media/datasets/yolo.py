"""YOLO labels: a text file for each image, and in it a line for each object."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath, read_text
from maskrt.media.datasets.coco import ImageInfo
from maskrt.media.datasets.document import (
    Document,
    DocumentBuilder,
    ImageEntry,
    NoLabelFilesError,
    list_label_files,
    match_label_files,
    pair_label_files,
    warn_of_unused_files,
)
from maskrt.media.datasets.yolo_config import CLASSES_FILE, find_config, read_config
from maskrt.media.datasets.yolo_pose import infer_keypoint_shape
from maskrt.media.datasets.yolo_splits import find_splits, get_label_path, read_extra_settings

_COORDINATE_TOLERANCE = 0.1  # labelling tools let a box extend slightly outside the image
_UNNAMED_CLASS_IDS = range(100_000)  # valid if neither the dataset nor a model names the classes


def contains_yolo_labels(path: StrPath) -> bool:
    """Whether directory `path` has a text file that starts with a digit, unlike a README."""
    for file in list_label_files(Path(path), ".txt"):
        with file.open("rb") as text:
            if text.read(64).lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1].isdigit():
                return True
    return False


def read_yolo_directory(
    images: Path, directory: Path, labels: Sequence[str], split: str | None
) -> Document:
    """Class ids index `labels`, unless the dataset lists its own class names."""
    files = list_label_files(directory, ".txt")
    try:
        entries = pair_label_files(images, directory, files, ".txt")
    except NoLabelFilesError:
        config_path = directory / "data.yaml"
        if config_path.is_file() and read_config(config_path).train:
            return read_yolo_splits(images, config_path, labels, split)
        raise
    warn_of_unused_files((file for file in files if file.name != CLASSES_FILE), entries)
    class_names, keypoint_shape = find_config(directory)
    class_names = class_names or dict(enumerate(labels))
    document = _convert_labels(images, directory, entries, class_names, keypoint_shape)
    return replace(document, searched_directories=(images, directory))


def read_yolo_splits(
    images: Path | None, config_path: Path, labels: Sequence[str], split: str | None
) -> Document:
    """Read the images of a data.yaml that are below `images`; only `split`, if it is there."""
    config = read_config(config_path)
    root, names_by_split, searched_directories = find_splits(config_path, config, images, split)
    names = dict.fromkeys(name for names in names_by_split.values() for name in names)
    label_paths = {name: get_label_path(root / name) for name in names}
    label_directories = {path.parent for path in label_paths.values()}
    files = [
        file for directory in label_directories for file in directory.glob("[!.]*.[tT][xX][tT]")
    ]
    entries = match_label_files(label_paths, files)
    if not any(entry.label_file for entry in entries):
        expected_path = label_paths[entries[0].name]
        raise MaskrtError(f"no image of {config_path} has a label file, such as {expected_path}")
    if split is None:
        warn_of_unused_files((file for file in files if file.name != CLASSES_FILE), entries)
    class_names = config.names_by_id or dict(enumerate(labels))
    return replace(
        _convert_labels(root, config_path, entries, class_names, config.kpt_shape),
        splits=names_by_split,
        yolo_settings=read_extra_settings(config_path),
        searched_directories=(*searched_directories, *label_directories),
    )


def _convert_labels(
    images: Path,
    source: Path,
    entries: Iterable[ImageEntry],
    class_names: Mapping[int, str],
    keypoint_shape: tuple[int, int] | None,
) -> Document:
    builder = DocumentBuilder(images, source)
    labelled_images = [
        (entry.label_file, image_info)
        for entry in entries
        if (image_info := builder.add_image(entry)) and entry.label_file
    ]
    if keypoint_shape is None:
        rows = _read_rows(file for file, _ in labelled_images)
        keypoint_shape = infer_keypoint_shape(rows, source)
    class_ids = class_names or _UNNAMED_CLASS_IDS
    max_class_id = 0
    for file, image_info in labelled_images:
        for line_number, tokens in _read_lines(file):
            try:
                fields = _parse_annotation(tokens, image_info, class_ids, keypoint_shape)
            except ValueError as error:
                raise MaskrtError(f"{file}, line {line_number}: {error}") from error
            builder.add_annotation(image_info, fields)
            max_class_id = max(max_class_id, fields["category_id"])
    class_names = class_names or {index: str(index) for index in range(max_class_id + 1)}
    return replace(builder.build(class_names), yolo_settings={})


def _read_lines(file: Path) -> Iterator[tuple[int, list[str]]]:
    for line_number, line in enumerate(read_text(file).splitlines(), start=1):
        if tokens := line.partition("#")[0].split():
            yield line_number, tokens


def _read_rows(files: Iterable[Path]) -> Iterator[np.ndarray]:
    """Yield the values after each line's class. `_parse_annotation` reports malformed lines."""
    for file in files:
        for _, tokens in _read_lines(file):
            with suppress(ValueError):
                yield np.array(tokens[1:], float)


def _parse_annotation(
    tokens: list[str],
    image_info: ImageInfo,
    class_ids: Collection[int],
    keypoint_shape: tuple[int, int] | None,
) -> dict[str, Any]:
    """Return the line's fields as a COCO annotation has them."""
    try:
        class_id, *values = map(float, tokens)
    except ValueError:
        raise ValueError(
            f"expected numbers with spaces between, and . for decimals: {' '.join(tokens)[:40]!r}"
        ) from None
    if not (class_id.is_integer() and int(class_id) in class_ids):
        raise ValueError(
            f"the class is {tokens[0]}; expected the number of a named class, "
            f"from {min(class_ids)} to {max(class_ids)}"
        )
    if len(values) < 4:
        raise ValueError("expected a class, then a box's centre and size, or a polygon's points")
    fields: dict[str, Any] = {"category_id": int(class_id)}
    image_size = image_info.width, image_info.height
    if keypoint_shape and len(values) > 5:
        value_count = 4 + math.prod(keypoint_shape)
        if len(values) not in (value_count, value_count + 1):
            raise ValueError(
                f"expected {value_count} values after the class, for a box and keypoints of shape "
                f"{list(keypoint_shape)}; got {len(values)}"
            )
        keypoints = np.full((keypoint_shape[0], 3), 2.0)  # 2 is COCO's flag for "visible"
        keypoints[:, : keypoint_shape[1]] = np.reshape(values[4:value_count], keypoint_shape)
        fields["keypoints"] = (keypoints * (*image_size, 1)).ravel().tolist()
        del values[4:value_count]
    if len(values) % 2:
        fields["score"] = values.pop()
    normalized_points = np.array(values).reshape(-1, 2)
    if not (np.abs(normalized_points - 0.5) <= 0.5 + _COORDINATE_TOLERANCE).all():
        raise ValueError("expected normalized coordinates, from 0 to 1")
    points = normalized_points * image_size
    if len(points) == 2:
        center, size = points
        return fields | {"bbox": np.append(center - size / 2, size).tolist()}
    return fields | {
        "bbox": np.append(points.min(0), np.ptp(points, axis=0)).tolist(),
        "segmentation": [points.ravel().tolist()],
    }
