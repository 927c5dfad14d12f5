"""A job's results in COCO's results format."""

from __future__ import annotations

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
from msgspec import Struct

from maskrt.core.errors import MaskrtError
from maskrt.core.files import read_text, write_atomically
from maskrt.instances import MaskFormat
from maskrt.jobs.job import Job
from maskrt.media.datasets.coco import (
    Annotation,
    Category,
    Id,
    ImageInfo,
    import_mask_tools,
    match_categories,
)
from maskrt.media.file_discovery import Listing
from maskrt.media.outputs.results import Line

log = logging.getLogger(__name__)

COCO_RESULTS = "coco-results.json"
# pycocotools takes a result's area, and so its size class, from `bbox` whenever there is one.
COCO_MASK_RESULTS = "coco-results-masks.json"
COCO_IDS = "coco-ids.json"
# These distinguish maskrt's files from a user's files of the same names.
_PREFIXES = {
    COCO_RESULTS: "[ \n",
    COCO_MASK_RESULTS: "[ \n",
    COCO_IDS: '{"info":{"description":"made by maskrt segment"},',
}


class _IdFile(Struct):
    images: list[ImageInfo]
    categories: list[Category]
    annotations: list[Annotation] = []  # a test set has none


class CocoResults:
    """Takes its ids from `ids_path`; with None, it numbers from 1 and writes coco-ids.json."""

    def __init__(
        self,
        directory: Path,
        inputs: Listing,
        labels: Sequence[str],
        ids_path: Path | None,
        mapping: Mapping[str, str],
        mask_format: MaskFormat,
    ) -> None:
        """Raise every error that can be detected before the job runs."""
        self._directory = directory
        self._inputs = inputs
        self._labels = labels
        self._ids_path = ids_path
        self._images: dict[str, ImageInfo] = {}  # by source
        self._category_ids: dict[int, Id] = {index: index + 1 for index in range(len(labels))}
        if not inputs.count_files():
            raise MaskrtError("COCO results are for images, and the inputs have none")
        for name in [COCO_RESULTS, COCO_MASK_RESULTS] + [COCO_IDS] * (not ids_path):
            path = directory / name
            if path.exists() and not _has_prefix(path, _PREFIXES[name]):
                raise MaskrtError(
                    f"{path} is not maskrt's; move it, or use another output directory"
                )
        if mask_format == "polygon":
            import_mask_tools()
        if ids_path:
            self._read_ids(ids_path, mapping)

    def write(self, job: Job, has_masks: bool) -> None:
        """Export the committed results of the job's images."""
        unmatched_counts: Counter[str] = Counter()
        self._write_file(COCO_RESULTS, self._list_records(job, unmatched_counts))
        if unmatched_counts:
            log.info("Left out of %s, having no category: %s", COCO_RESULTS, dict(unmatched_counts))
        if has_masks:
            records = self._list_records(job, Counter())
            self._write_file(
                COCO_MASK_RESULTS, ({k: v for k, v in r.items() if k != "bbox"} for r in records)
            )
            log.info("Score masks with %s, and boxes with %s", COCO_MASK_RESULTS, COCO_RESULTS)
        else:  # an earlier model's file would not match the other two
            (self._directory / COCO_MASK_RESULTS).unlink(missing_ok=True)
        if not self._ids_path:
            categories = [{"id": n, "name": name} for n, name in enumerate(self._labels, 1)]
            images = (
                {"id": n, "file_name": line["source"], **{k: line[k] for k in ("width", "height")}}
                for n, line in enumerate(self._list_lines(job), 1)
            )
            header = f'"categories":{json.dumps(categories)},"annotations":[],"images":[\n'
            self._write_file(COCO_IDS, images, header, "}")

    def _write_file(
        self, name: str, items: Iterable[dict[str, Any]], header: str = "", footer: str = ""
    ) -> None:
        with write_atomically(self._directory / name) as path, path.open("w", newline="") as file:
            file.write(_PREFIXES[name] + header)
            for index, item in enumerate(items):
                file.write(",\n" * bool(index) + json.dumps(item, separators=(",", ":")))
            file.write(f"\n]{footer}\n")

    def _list_lines(self, job: Job) -> Iterator[Line]:
        """An input that failed under --overwrite still has another recipe's line; omit it."""
        for line, _ in job.store.results.read_lines():
            is_current = line.get("fingerprint", "").startswith(job.image_recipe_hash)
            if is_current and "time" not in line and self._inputs.contains(line["source"]):
                yield line

    def _list_records(self, job: Job, unmatched_counts: Counter[str]) -> Iterator[dict[str, Any]]:
        for image_number, line in enumerate(self._list_lines(job), 1):
            image = self._images.get(line["source"])
            if image and (image.width, image.height) != (line["width"], line["height"]):
                raise MaskrtError(
                    f"{line['source']} is {line['width']}x{line['height']} when upright, but "
                    f"{image.width}x{image.height} in {self._ids_path}; use the images as annotated"
                )
            for instance in line["instances"]:
                if instance["class_id"] not in self._category_ids:
                    unmatched_counts[instance["label"]] += 1
                    continue
                left, top, right, bottom = instance["box"]
                mask = instance["mask"]
                if isinstance(mask, list):
                    mask = _convert_polygons_to_rle(mask, line["height"], line["width"])
                yield {
                    "image_id": image.id if image else image_number,
                    "category_id": self._category_ids[instance["class_id"]],
                    "score": instance["score"],
                    "bbox": [left, top, round(right - left, 3), round(bottom - top, 3)],
                } | ({"segmentation": mask} if mask else {})

    def _read_ids(self, ids_path: Path, mapping: Mapping[str, str]) -> None:
        try:
            file = msgspec.json.decode(read_text(ids_path), type=_IdFile, strict=False)
        except (msgspec.DecodeError, RecursionError) as error:
            raise MaskrtError(f"{ids_path} is not a COCO file of images: {error}") from error
        used_ids = {a.category_id for a in file.annotations} or {c.id for c in file.categories}
        class_ids = match_categories(file.categories, used_ids, self._labels, mapping)
        self._category_ids = {class_id: category for category, class_id in class_ids.items()}
        if len(self._category_ids) < len(class_ids):
            raise MaskrtError(
                f"two categories in {ids_path} fit one label; leave one out with --map CATEGORY="
            )
        images_by_name: dict[str, list[ImageInfo]] = defaultdict(list)
        for image in file.images:
            images_by_name[_normalize_file_name(image.file_name)].append(image)
        paths_by_id: dict[Id, Path] = {}
        for path, name in self._inputs.list_files():
            # Below a linked directory, `name` is not a suffix of the resolved `path`.
            candidates = sorted(_list_suffixes(path) + _list_suffixes(name), key=len)
            images = next(filter(None, map(images_by_name.get, reversed(candidates))), [])
            if len(images) != 1:
                raise MaskrtError(
                    f"expected one image in {ids_path} whose file_name ends the path {path}, "
                    f"found {len(images)}; pass only the images that it lists"
                )
            if (other_path := paths_by_id.setdefault(images[0].id, path)) != path:
                raise MaskrtError(
                    f"{other_path} and {path} fit one image in {ids_path}; name one of them"
                )
            self._images[str(path)] = images[0]


def _convert_polygons_to_rle(
    polygons: list[list[float]], height: int, width: int
) -> dict[str, Any]:
    """COCO's results format has no polygons, and `loadRes` fails on them."""
    tools = import_mask_tools()
    empty_mask = [{"size": [height, width], "counts": [height * width]}]
    rle = tools.merge(tools.frPyObjects(polygons or empty_mask, height, width))
    return {"size": [height, width], "counts": rle["counts"].decode()}


def _list_suffixes(path: Path) -> list[str]:
    return ["/".join(path.parts[start:]) for start in range(bool(path.anchor), len(path.parts))]


def _normalize_file_name(file_name: str) -> str:
    parts = PurePosixPath(file_name.replace("\\", "/")).parts
    return "/".join(part for part in parts if part not in ("/", "..") and not part.endswith(":"))


def _has_prefix(path: Path, prefix: str) -> bool:
    with path.open("rb") as file:
        return file.read(len(prefix)) == prefix.encode()
