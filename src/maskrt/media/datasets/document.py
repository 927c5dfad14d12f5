"""A dataset of any format as COCO JSON text, with every key that it has."""

import logging
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from maskrt.core.errors import MaskrtError
from maskrt.media.datasets.coco import CocoFile, Dataset, ImageInfo, build_dataset, parse_coco
from maskrt.media.file_discovery import find_images
from maskrt.media.images import open_image

log = logging.getLogger(__name__)

CONTACT_SHEET_NAME = "least-certain.jpg"  # also the end of such a file's name
# Each split, by the lower-case names that exporters give it.
SPLIT_NAMES = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


@dataclass(frozen=True)
class Document:
    images: Path  # the directory that the file names are relative to
    source: Path  # the file or directory of annotations
    text: str | bytes
    file: CocoFile  # the fields of `text` that maskrt reads
    splits: Mapping[str, Sequence[str]] = field(default_factory=dict)  # file names, by split
    yolo_settings: Mapping[str, Any] | None = None  # other keys of data.yaml; None unless YOLO
    searched_directories: Sequence[Path] = ()  # a file written there would become an input
    read_errors: Sequence[str] = ()  # of the images that were left out

    def to_dataset(
        self, labels: Sequence[str] | None = None, mapping: Mapping[str, str] | None = None
    ) -> Dataset:
        return build_dataset(self.file, self.images, self.source, labels, mapping)


class NoLabelFilesError(MaskrtError):
    """No image has a label file."""


class ImageEntry(NamedTuple):
    name: str  # relative to the image directory
    label_file: Path | None


class DocumentBuilder:
    """Converts a format that has neither ids nor image sizes."""

    def __init__(self, images: Path, source: Path) -> None:
        self._images = images
        self._source = source
        self._image_records: list[Raw] = []
        self._annotation_records: list[Raw] = []
        self._read_errors: list[str] = []

    def add_image(
        self, entry: ImageEntry, fields: Mapping[str, Any] | None = None
    ) -> ImageInfo | None:
        """Return None if the image is unreadable. `fields` override those from its header."""
        path = self._images / entry.name
        try:
            entry.name.encode()
            with open_image(path) as header:
                size = {"width": header.width, "height": header.height}
        except (MaskrtError, UnicodeEncodeError) as error:
            is_misnamed = isinstance(error, UnicodeEncodeError)
            self.skip_image(f"the name {str(path)!a} is not UTF-8" if is_misnamed else str(error))
            return None
        record = {"id": len(self._image_records), "file_name": entry.name, **size, **(fields or {})}
        self._image_records.append(Raw(msgspec.json.encode(record)))
        return msgspec.convert(record, ImageInfo)

    def skip_image(self, message: str) -> None:
        log.warning("Skipped: %s", message)
        self._read_errors.append(message)

    def add_annotation(self, image_info: ImageInfo, fields: Mapping[str, Any]) -> None:
        # Ids start at 1, because COCO's evaluators treat 0 as "unmatched".
        record = {"id": len(self._annotation_records) + 1, "image_id": image_info.id, **fields}
        self._annotation_records.append(Raw(msgspec.json.encode(record)))

    def build(self, category_names: Mapping[int, str]) -> Document:
        text = msgspec.json.encode(
            {
                "categories": [{"id": key, "name": name} for key, name in category_names.items()],
                "images": self._image_records,
                "annotations": self._annotation_records,
            }
        )
        file = parse_coco(text, self._images, self._source)
        return Document(self._images, self._source, text, file, read_errors=self._read_errors)


def list_image_names(directory: Path) -> Iterator[str]:
    """Yield the images' paths relative to `directory`, except those of contact sheets."""
    names = (name.as_posix() for _, name in find_images([directory]))
    return (name for name in names if not name.endswith(CONTACT_SHEET_NAME))


def list_label_files(directory: Path, suffix: str) -> list[Path]:
    """Search `directory` as for images: to any depth and through links, but not hidden entries."""
    files: list[Path] = []
    visited = set()
    directories, links = deque([directory] if directory.is_dir() else []), deque[Path]()
    while directories or links:  # links go last, so that a directory keeps its own name
        parent = (directories or links).popleft()
        if (real_parent := parent.resolve()) in visited:
            continue
        visited.add(real_parent)
        for path in sorted(parent.glob("[!.]*")):
            if path.suffix.lower() == suffix:
                files.append(path)
            elif path.is_dir() and not real_parent.is_relative_to(path.resolve()):
                (links if path.is_symlink() else directories).append(path)
    return files


def match_label_files(
    expected_paths: Mapping[str, Path], files: Iterable[Path]
) -> list[ImageEntry]:
    """Pair each image's name with its expected path among `files`, or with a variant of that path.

    Variants differ in case or Unicode form, which Windows and macOS ignore, or are named a.jpg.txt.
    """
    available = set(files)
    unclaimed = sorted(available.difference(expected_paths.values()))
    variants = {_normalize_path(file): file for file in unclaimed}
    entries = []
    for name, path in expected_paths.items():
        file = path if path in available else None
        if file is None and variants:
            long_path = path.with_name(Path(name).name + path.suffix)
            file = variants.get(_normalize_path(long_path)) or variants.get(_normalize_path(path))
        entries.append(ImageEntry(name, file))
    return entries


def _normalize_path(path: Path) -> str:
    return unicodedata.normalize("NFC", str(path)).casefold()


def pair_label_files(
    images: Path, directory: Path, files: Iterable[Path], suffix: str
) -> list[ImageEntry]:
    """Pair each image with the file below `directory` that has its relative path and `suffix`."""
    paths = {name: (directory / name).with_suffix(suffix) for name in list_image_names(images)}
    entries = match_label_files(paths, files)
    names_by_file: dict[Path, str] = {}
    for name, file in entries:
        if file and names_by_file.setdefault(file, name) != name:
            raise MaskrtError(
                f"{file} could label {images / names_by_file[file]} or {images / name}; "
                "remove one of them"
            )
    if not names_by_file:
        raise NoLabelFilesError(
            f"no file in {directory} has the name of an image in {images}; "
            f"a/b.jpg needs a/b{suffix}, and a COCO dataset is passed as its .json file"
        )
    return entries


def warn_of_unused_files(files: Iterable[Path], entries: Iterable[ImageEntry]) -> None:
    if unused_files := set(files) - {entry.label_file for entry in entries}:
        log.warning(
            "%d label files have no image, such as %s", len(unused_files), min(unused_files)
        )
