"""Pascal VOC labels: an XML file for each image, and in it an `object` for each box."""

import logging
import math
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from maskrt.core.errors import MaskrtError
from maskrt.core.files import read_bytes, read_text
from maskrt.media.datasets.document import (
    SPLIT_NAMES,
    Document,
    DocumentBuilder,
    ImageEntry,
    list_label_files,
    pair_label_files,
    warn_of_unused_files,
)

log = logging.getLogger(__name__)

_CORNER_TAGS = "xmin", "ymin", "xmax", "ymax"
_COCO_KEYS = {"id", "image_id", "category_id", "bbox", "segmentation", "area", "iscrowd"}
_COCO_KEYS |= {"file_name", "width", "height"}


def list_voc_files(directory: Path) -> list[Path]:
    """Return the XML files below `directory` whose root is `annotation`."""

    def is_voc_file(path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.search(rb"<annotation[\s>/]", file.read(1024).replace(b"\0", b"")))

    files = list_label_files(directory, ".xml")
    # Once one file is VOC, a damaged one must be an error, and not an image with no objects.
    return files if any(map(is_voc_file, files)) else []


def read_voc(images: Path, directory: Path, files: list[Path], split: str | None) -> Document:
    """Categories get ids from 1, in the order of their names."""
    entries = pair_label_files(images, directory, files, ".xml")
    warn_of_unused_files(files, entries)
    splits = _read_image_sets(directory.resolve().parent / "ImageSets/Main", entries)
    if split in splits:
        log.info("Split of %s: %s (%d images)", directory, split, len(splits[split]))
        selected_names = set(splits[split])
        entries = [entry for entry in entries if entry.name in selected_names]
    label_files = [entry.label_file for entry in entries if entry.label_file]
    names = {_get_name(item) for file in label_files for item in _parse_xml(file).findall("object")}
    category_ids = {name: index for index, name in enumerate(sorted(names), start=1)}
    builder = DocumentBuilder(images, directory)
    for entry in entries:
        try:
            _add_entry(builder, entry, category_ids)
        except (ValueError, RecursionError) as error:
            raise MaskrtError(f"{entry.label_file}: {error}") from error
    document = builder.build({index: name for name, index in category_ids.items()})
    return replace(document, splits=splits, searched_directories=(images, directory))


def _read_image_sets(directory: Path, entries: list[ImageEntry]) -> dict[str, list[str]]:
    """Return the image names by split, or nothing unless both `train` and `val` have images."""
    names_by_stem = {entry.name.rpartition(".")[0]: entry.name for entry in entries}
    splits = {}
    for path in sorted(directory.glob("*.txt")):
        if split := SPLIT_NAMES.get(path.stem.lower()):
            stems = (line.strip() for line in read_text(path).splitlines())
            splits[split] = [names_by_stem[stem] for stem in stems if stem in names_by_stem]
    return splits if splits.get("train") and splits.get("val") else {}


def _add_entry(builder: DocumentBuilder, entry: ImageEntry, category_ids: dict[str, int]) -> None:
    root = _parse_xml(entry.label_file) if entry.label_file else Element("annotation")
    image_fields = _convert_children(root, "object", "size")
    # LabelImg writes a size of 0 for an image that it cannot measure.
    if root.findtext("size/width", "").strip():
        size = {name: round(_parse_number(root, f"size/{name}")) for name in ("width", "height")}
        image_fields |= size if min(size.values()) > 0 else {}
    if not (image_info := builder.add_image(entry, image_fields)):
        return
    for item in root.findall("object"):
        if not (name := _get_name(item)):
            raise ValueError("an <object> has no <name>")
        left, top, right, bottom = (_parse_number(item, f"bndbox/{tag}") for tag in _CORNER_TAGS)
        fields = {
            "category_id": category_ids[name],
            "bbox": [min(left, right), min(top, bottom), abs(right - left), abs(bottom - top)],
        }
        converted_tags = ["name", "bndbox"]
        if item.find("polygon/x3") is not None:  # Roboflow's: x1, y1, x2, y2 and so on
            numbers = range(1, len(item.findall("polygon/*")) // 2 + 1)
            paths = (f"polygon/{axis}{number}" for number in numbers for axis in "xy")
            fields["segmentation"] = [[_parse_number(item, path) for path in paths]]
            converted_tags.append("polygon")
        builder.add_annotation(image_info, fields | _convert_children(item, *converted_tags))


def _parse_xml(path: Path) -> Element:
    try:
        root = ElementTree.fromstring(read_bytes(path))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise MaskrtError(
            f"{path} is not valid XML ({error}); correct it, and save it as UTF-8"
        ) from error
    if root.tag != "annotation":
        raise MaskrtError(f"{path} is not Pascal VOC: its root is <{root.tag}>, not <annotation>")
    return root


def _get_name(item: Element) -> str:
    return item.findtext("name", "").strip()


def _parse_number(element: Element, path: str) -> float:
    text = element.findtext(path)
    try:
        if math.isfinite(value := float(text or "")):
            return value
    except ValueError:
        pass
    raise ValueError(f"expected a number at {path}, with . for decimals; got {text!r:.40}")


def _convert_children(element: Element, *excluded_tags: str) -> dict[str, Any]:
    """Return the child elements as JSON values. A repeated tag gives a list."""
    values_by_key = defaultdict(list)
    for child in element:
        if child.tag not in excluded_tags:
            key = f"voc_{child.tag}" if child.tag in _COCO_KEYS else child.tag
            values_by_key[key].append(_convert_element(child))
    fields = {key: values if values[1:] else values[0] for key, values in values_by_key.items()}
    return {f"@{name}": value for name, value in element.items()} | fields


def _convert_element(element: Element) -> Any:
    if element.tag == "attributes" and element.find("attribute/name") is not None:
        # CVAT's, converted to what it writes in a COCO file.
        return {_get_name(item): item.findtext("value", "") for item in element}
    if len(element):
        return _convert_children(element)
    text = (element.text or "").strip()
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,14}", text) else text
