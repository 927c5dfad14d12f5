"""Recognizes the format of box and mask annotations, and reads them."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath, read_text
from maskrt.media.datasets.coco import Dataset, parse_coco
from maskrt.media.datasets.document import Document
from maskrt.media.datasets.voc import list_voc_files, read_voc
from maskrt.media.datasets.yolo import contains_yolo_labels, read_yolo_directory, read_yolo_splits
from maskrt.media.datasets.yolo_config import YAML_SUFFIXES

log = logging.getLogger(__name__)


def read_annotations(
    images: StrPath,
    path: StrPath,
    labels: Sequence[str],
    mapping: Mapping[str, str] | None = None,
    split: str = "train",
) -> Dataset:
    """Read annotations of any format, and match their categories to a model's `labels`."""
    return read_document(Path(images), Path(path), labels, split).to_dataset(labels, mapping)


def read_document(
    images: Path | None, path: Path, labels: Sequence[str] = (), split: str | None = None
) -> Document:
    """Read a COCO file, a YOLO data.yaml, or a directory of YOLO or Pascal VOC labels.

    `labels` name the classes of YOLO labels that have no names. `split` selects one of a
    data.yaml's splits, if `images` contains it.
    """
    if path.suffix.lower() in YAML_SUFFIXES and not path.is_dir():
        return read_yolo_splits(images, path, labels, split)
    if images is None and (path / "data.yaml").is_file():
        return read_yolo_splits(None, path / "data.yaml", labels, split)
    if images is None:
        raise MaskrtError("--images is required, unless --annotations is a data.yaml")
    if path.is_dir():
        return _read_directory(images, path, labels, split)
    text = read_text(path)
    if path.suffix.lower() in (".txt", ".xml") and not text.lstrip().startswith("{"):
        raise MaskrtError(
            f"{path} is not a COCO file or a data.yaml; for YOLO or Pascal VOC labels, "
            "which have one file for each image, pass their directory"
        )
    return Document(images, path, text, parse_coco(text, images, path))


def is_mask_directory(path: Path) -> bool:
    return path.is_dir() and not (contains_yolo_labels(path) or list_voc_files(path))


def _read_directory(
    images: Path, directory: Path, labels: Sequence[str], split: str | None
) -> Document:
    # VOC's root also has ImageSets, whose lists of numeric names resemble YOLO labels.
    if voc_files := list_voc_files(directory / "Annotations"):
        return read_voc(images, directory / "Annotations", voc_files, split)
    if voc_files := list_voc_files(directory):
        if not contains_yolo_labels(directory):
            return read_voc(images, directory, voc_files, split)
        log.warning(
            "%s has both YOLO and Pascal VOC labels; its %d XML files are ignored",
            directory,
            len(voc_files),
        )
    return read_yolo_directory(images, directory, labels, split)
