"""Finds the images of each split that a YOLO dataset's data.yaml lists."""

# ruff: noqa: PTH100  (abspath leaves symlinks unresolved, so `images` stays in a linked path)

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from maskrt.core.errors import MaskrtError
from maskrt.core.files import read_text
from maskrt.media.datasets.coco import find_path_suffix
from maskrt.media.datasets.document import SPLIT_NAMES, list_image_names
from maskrt.media.datasets.yolo_config import DatasetConfig

log = logging.getLogger(__name__)

# Keys that describe the original files or their line format, and would be wrong in a copy.
_LAYOUT_KEYS = "path minival download nc names kpt_shape flip_idx".split()


class Splits(NamedTuple):
    root: Path
    names: dict[str, list[str]]  # image paths relative to `root`, by split
    searched_directories: list[Path]


def find_splits(
    config_path: Path, config: DatasetConfig, images: Path | None, preferred_split: str | None
) -> Splits:
    """List the images below `images`. If `preferred_split` has any, the others are left out."""
    roots = [config_path.parent / path for path in _list_entries(config.path, config_path)]
    roots = [root for root in (*roots, config_path.parent, images) if root and root.is_dir()]
    entries_by_split = {
        "train": config.train,
        "val": config.val,
        "test": config.test,
    }
    paths_by_split: dict[str, list[str]] = {}
    directories = []
    missing_splits = set()
    for split in sorted(entries_by_split, key=lambda split: split != preferred_split):
        paths: list[str] = []
        for entry in _list_entries(entries_by_split[split], config_path):
            if (location := _locate(roots, entry)) is None:
                # Roboflow lists splits that it did not export.
                missing_splits.add(split)
                log.warning("Skipped: %s lists %s, which does not exist", config_path, entry)
            elif location.is_dir():
                directories.append(location)
                if any(location.glob("[!.]*")):
                    paths += (str(location / name) for name in list_image_names(location))
            else:
                paths += _read_image_list(location, roots)
        if paths := list(dict.fromkeys(_select_below(paths, images) if images else paths)):
            paths_by_split[split] = paths
            if split == preferred_split:
                break
    if not paths_by_split:
        suffix = f" below {images}" if images else ""
        raise MaskrtError(f"the `train`, `val` and `test` of {config_path} have no images{suffix}")
    if preferred_split and preferred_split not in paths_by_split:
        # Another split replaces a missing one only if `images` is that split's own directory.
        paths, *others = paths_by_split.values()
        split_directory = Path(os.path.commonpath([Path(path).parent for path in paths]))
        is_selected = images and images.resolve().is_relative_to(split_directory.resolve())
        if others or (preferred_split in missing_splits and not is_selected):
            raise MaskrtError(
                f"{config_path} has no `{preferred_split}` images; "
                "pass one split's directory as --images"
            )
    counts = (f"{split} ({len(paths)} images)" for split, paths in paths_by_split.items())
    log.info("Splits of %s: %s", config_path, ", ".join(counts))
    all_paths = [path for paths in paths_by_split.values() for path in paths]
    # Two levels above an image, the root also contains `images/train` or `train/images`.
    root = Path(os.path.commonpath([*all_paths, *(Path(all_paths[0]).parents[:2])]))
    if root.name == "images":
        root = root.parent
    names = {
        split: [Path(path).relative_to(root).as_posix() for path in paths]
        for split, paths in paths_by_split.items()
    }
    return Splits(root, names, directories)


def get_label_path(image_path: Path) -> Path:
    """Replace the last `images` directory by `labels`, if there is one, and the suffix by .txt."""
    parts = list(image_path.parts)
    if "images" in parts[:-1]:
        parts[len(parts) - 2 - parts[-2::-1].index("images")] = "labels"
    return Path(*parts).with_suffix(".txt")


def read_extra_settings(config_path: Path) -> dict[str, Any]:
    try:
        settings = yaml.safe_load(read_text(config_path))
    except (yaml.YAMLError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise MaskrtError(f"{config_path} is not a valid YOLO dataset file: {reason}") from error
    return {
        key: value
        for key, value in settings.items()
        if key not in _LAYOUT_KEYS and str(key).lower() not in SPLIT_NAMES
    }


def _list_entries(value: Any, config_path: Path) -> list[str]:
    entries = value if isinstance(value, list) else [value or ""]
    if not all(isinstance(entry, str) for entry in entries):
        raise MaskrtError(f"expected a path or a list of paths in {config_path}, got {value!r:.80}")
    return [entry.replace("\\", "/") for entry in entries if entry not in ("", "null", "~")]


def _locate(roots: Sequence[Path], entry: str) -> Path | None:
    """Return the longest end of `entry` that exists relative to one of `roots`."""
    matches = [
        (name, root) for root in roots if (name := find_path_suffix(root, entry, os.path.exists))
    ]
    # Without its split, a path such as ../test/images would match every split's images.
    matches = [(name, root) for name, root in matches if name == entry or name != "images"]
    if not matches:
        return None
    name, root = max(matches, key=lambda match: len(match[0]))
    return Path(os.path.abspath(root / name))


def _read_image_list(path: Path, roots: Sequence[Path]) -> Iterator[str]:
    for line_number, line in enumerate(read_text(path).splitlines(), start=1):
        if not (entry := line.strip().replace("\\", "/")):
            continue
        if (image_path := _locate([path.parent, *roots], entry)) is None:
            raise MaskrtError(f"{path}, line {line_number}: {entry[:200]} does not exist")
        yield str(image_path)


def _select_below(paths: Sequence[str], directory: Path) -> list[str]:
    real_directory = directory.resolve()
    prefix = os.path.abspath(directory).rstrip(os.sep) + os.sep
    return [
        path
        for path in paths
        if path.startswith(prefix) or Path(path).parent.resolve().is_relative_to(real_directory)
    ]
