"""Writes a labelled dataset as a YOLO segmentation directory."""

import filecmp
import logging
import os
import re
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import msgspec
import numpy as np
import yaml

from maskrt.core.errors import MaskrtError
from maskrt.core.files import read_text, require_creatable, write_atomically
from maskrt.core.masks import Masks
from maskrt.core.polygons import merge_rings
from maskrt.core.progress import show_progress
from maskrt.jobs.labelling.coco_output import is_labelled_file, require_same_content, write_coco
from maskrt.jobs.labelling.job import LabellingJob
from maskrt.media.datasets.coco import (
    Annotation,
    CocoFile,
    Id,
    ImageInfo,
    encode_annotation_rle,
    import_mask_tools,
    parse_segmentation,
)
from maskrt.media.datasets.document import CONTACT_SHEET_NAME, Document
from maskrt.media.datasets.yolo_splits import get_label_path

log = logging.getLogger(__name__)

_COCO_FILE_NAME = "annotations.json"
_HOLDOUT_FRACTION = 0.1
_HOLDOUT_NOTE = "The input has no `val` split, so {} of its {} `train` images are held out as `val`"
_SPLIT_DIRECTORY = re.compile(r"(?:^|/)(train|val|test)(?:id|idation)?\d*/", re.IGNORECASE)


class YoloOutput:
    def __init__(self, directory: Path, document: Document, overwrite: bool) -> None:
        """Raise if `directory` cannot be written, before any image is labelled."""
        self.path = directory / "data.yaml"
        self.contact_sheet_path = directory / CONTACT_SHEET_NAME
        self._directory = directory
        self._document = document
        self._overwrite = overwrite
        _check_directory(directory, document)
        self._file_names = _assign_file_names(document)
        categories = document.file.categories
        if document.yolo_settings is None:
            ids = sorted((c.id for c in categories), key=lambda key: (isinstance(key, str), key))
            self._class_ids = {category_id: index for index, category_id in enumerate(ids)}
        else:
            self._class_ids = {category.id: int(category.id) for category in categories}

    def write(self, job: LabellingJob) -> None:
        # Without its labels, an image that failed would be trained on as background.
        image_infos = [i for i in self._document.file.images if i.id not in job.failed_image_ids]
        copies = [
            (self._document.images / i.file_name, self._directory / self._file_names[i.id])
            for i in image_infos
        ]
        coco_path = self._directory / _COCO_FILE_NAME
        with write_atomically(coco_path) as partial_path:
            write_coco(job, partial_path, self._file_names)
            if coco_path.exists() and self._overwrite:
                self._remove_stale_files(coco_path, {self._file_names[i.id] for i in image_infos})
            elif coco_path.exists():
                require_same_content(coco_path, partial_path)
                for path, text in self._render_text_files(job, image_infos):
                    require_same_content(path, text.encode())
                for source, target in copies:
                    require_same_content(target, source)
        for source, target in show_progress(copies, "Copying", "images"):
            # Not a link, because trainers rewrite images that they consider damaged.
            if not (target.exists() and filecmp.cmp(source, target)):
                with write_atomically(target) as partial_path:
                    shutil.copy2(source, partial_path)
        for path, text in self._render_text_files(job, image_infos):
            with write_atomically(path) as partial_path:
                partial_path.write_bytes(text.encode())
        if holdout_note := _hold_out_validation(self._assign_splits(image_infos))[1]:
            log.info("%s", holdout_note)
        if crowd_count := sum(bool(a.iscrowd) for a in self._document.file.annotations):
            log.info("YOLO has no crowd regions, so %d are only in %s", crowd_count, coco_path)

    def _render_text_files(
        self, job: LabellingJob, image_infos: list[ImageInfo]
    ) -> Iterator[tuple[Path, str]]:
        for image_info in show_progress(image_infos, "Writing labels", "images"):
            annotations = (
                msgspec.json.decode(record, type=Annotation, strict=False)
                for record in job.list_records(image_info.id)
            )
            lines = (self._format_line(a, image_info) for a in annotations if not a.iscrowd)
            label_name = get_label_path(Path(self._file_names[image_info.id]))
            yield self._directory / label_name, "".join(lines)
        all_names = [self._file_names[image_info.id] for image_info in image_infos]
        splits, holdout_note = _hold_out_validation(self._assign_splits(image_infos))
        entries = {}
        for split, names in splits.items():
            common_directory = os.path.commonpath([PurePosixPath(name).parent for name in names])
            prefix = PurePosixPath(*Path(common_directory).parts).as_posix()
            if sum(name.startswith(f"{prefix}/") for name in all_names) == len(names):
                entries[split] = prefix
            else:
                entries[split] = f"{split}.txt"
                yield self._directory / entries[split], "".join(f"./{name}\n" for name in names)
        yield self.path, self._render_config(entries, holdout_note)

    def _format_line(self, annotation: Annotation, image_info: ImageInfo) -> str:
        if not (rings := _get_rings(annotation, image_info)):
            return ""
        points = (merge_rings(rings)[0] / (image_info.width, image_info.height)).clip(0, 1)
        coordinates = " ".join(f"{value:.6f}" for value in points.ravel().tolist())
        return f"{self._class_ids[annotation.category_id]} {coordinates}\n"

    def _assign_splits(self, image_infos: list[ImageInfo]) -> dict[str, list[str]]:
        """Use the input's splits, or else directories named as splits, or else only `train`."""
        splits = defaultdict(list)
        if self._document.splits:
            new_names = {i.file_name: self._file_names[i.id] for i in image_infos}
            for split, names in self._document.splits.items():
                splits[split] = [new_names[name] for name in names if name in new_names]
        else:
            names = [self._file_names[image_info.id] for image_info in image_infos]
            matches = [_SPLIT_DIRECTORY.search(name) for name in names]
            has_split_directories = all(matches)
            for name, match in zip(names, matches, strict=True):
                splits[match[1].lower() if match and has_split_directories else "train"].append(
                    name
                )
        return {split: splits[split] for split in ("train", "val", "test") if splits[split]}

    def _render_config(self, entries: dict[str, str], holdout_note: str) -> str:
        text = (
            f"# Has model-labelled masks. {_COCO_FILE_NAME} marks them, with their predicted IoU.\n"
        )
        if holdout_note:
            text += f"# {holdout_note}.\n"
        names = {self._class_ids[c.id]: c.name for c in self._document.file.categories}
        names = {index: names.get(index, str(index)) for index in range(max(names) + 1)}
        # Trainers require both keys, and a split that repeated another would inflate their scores.
        settings = {"train": None, "val": None, **entries, "nc": len(names), "names": names}
        settings |= self._document.yolo_settings or {}
        return text + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)

    def _remove_stale_files(self, coco_path: Path, current_names: set[str]) -> None:
        """Remove the images and labels that the previous run wrote, and this one does not."""
        try:
            previous_file = msgspec.json.decode(read_text(coco_path), type=CocoFile, strict=False)
        except msgspec.DecodeError as error:
            raise MaskrtError(f"{coco_path} is damaged ({error}); pass another --output") from error
        directory = self._directory.resolve()
        for name in {image.file_name for image in previous_file.images} - current_names:
            for path in (directory / name, directory / get_label_path(Path(name))):
                if path.resolve().is_relative_to(directory):
                    path.unlink(missing_ok=True)


def _hold_out_validation(splits: dict[str, list[str]]) -> tuple[dict[str, list[str]], str]:
    """Move part of `train` to a missing `val`. Return the splits, and a note if they changed."""
    names = splits.get("train", [])
    if "val" in splits or len(names) < 2:
        return splits, ""
    # A hash of the name keeps an image in its split when the dataset grows.
    hashes = {name: zlib.crc32(name.encode()) / 2**32 for name in names}
    count = sum(value < _HOLDOUT_FRACTION for value in hashes.values())
    count = min(max(count, 1), len(names) - 1)
    ranked = sorted(names, key=hashes.__getitem__)
    new_splits = {"train": sorted(ranked[count:]), "val": sorted(ranked[:count])}
    return splits | new_splits, _HOLDOUT_NOTE.format(count, len(names))


def _check_directory(directory: Path, document: Document) -> None:
    real_directory = directory.resolve()
    image_directories = {(document.images / i.file_name).parent for i in document.file.images}
    for path in (document.source, *image_directories):
        if path.resolve().is_relative_to(real_directory):
            raise MaskrtError(f"{directory} contains the input {path}; pass another --output")
    for path in document.searched_directories:
        if real_directory.is_relative_to(path.resolve()):
            raise MaskrtError(
                f"{directory} is inside the input {path}, whose files it would join; "
                "pass an --output outside it"
            )
    is_empty = not directory.exists() or (directory.is_dir() and not any(directory.glob("[!.]*")))
    if not (is_empty or is_labelled_file(directory / _COCO_FILE_NAME)):
        raise MaskrtError(
            f"{directory} exists and was not written by maskrt label; pass a new directory for "
            "YOLO, or a .json file for COCO"
        )
    require_creatable(directory / _COCO_FILE_NAME)


def _assign_file_names(document: Document) -> dict[Id, str]:
    """Keep each image's relative path, below a directory named `images` as YOLO requires."""
    file_names = {}
    names_by_label_path: dict[Path, str] = {}
    for image_info in document.file.images:
        name = Path(os.path.relpath(document.images / image_info.file_name, document.images))
        if name.parts[0] == os.pardir:
            name = Path(name.name)
        if "images" not in name.parts[:-1]:
            name = "images" / name
        label_path = get_label_path(name)
        if label_path in names_by_label_path:
            raise MaskrtError(
                f"{names_by_label_path[label_path]} and {image_info.file_name} would share the "
                f"label file {label_path}; rename one, or write a .json file"
            )
        names_by_label_path[label_path] = image_info.file_name
        file_names[image_info.id] = name.as_posix()
    return file_names


def _get_rings(annotation: Annotation, image_info: ImageInfo) -> list[np.ndarray]:
    mask = parse_segmentation(annotation.segmentation, image_info)
    if isinstance(mask, list):
        return [np.reshape(polygon, (-1, 2)) for polygon in mask]
    if mask and (rle := encode_annotation_rle(annotation, image_info)):
        return Masks.from_dense(import_mask_tools().decode(rle)[None]).polygons()[0]
    return []
