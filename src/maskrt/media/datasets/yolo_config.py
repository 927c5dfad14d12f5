"""Finds a YOLO dataset's class names and keypoint shape, in the files next to its labels."""

import logging
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml

from maskrt.core.errors import MaskrtError
from maskrt.core.files import read_bytes, read_text
from maskrt.media.datasets.document import SPLIT_NAMES

log = logging.getLogger(__name__)

CLASSES_FILE = "classes.txt"  # labelImg's
_STANDARD_FILES = (
    CLASSES_FILE,
    "data.yaml",
    "data.yml",
    "dataset.yaml",
    "obj.names",
    "_darknet.labels",
)
YAML_SUFFIXES = (".yaml", ".yml")
_NAMES_KEY = re.compile(rb"^(\xef\xbb\xbf)?names\s*:", re.MULTILINE)
_SPLIT_NAME = re.compile(r"labels|(train|val|valid|validation|test)\d*", re.IGNORECASE)


class DatasetConfig(msgspec.Struct):
    """The fields of Ultralytics' data.yaml that locate the images and define the labels."""

    names: list[str] | dict[int, str] | None = None
    kpt_shape: tuple[Annotated[int, msgspec.Meta(gt=0)], Literal[2, 3]] | None = None
    # Validated only when the splits are read.
    path: Any = None
    train: Any = None
    val: Any = None
    test: Any = None

    @property
    def names_by_id(self) -> dict[int, str]:
        return self.names if isinstance(self.names, dict) else dict(enumerate(self.names or ()))


def find_config(label_directory: Path) -> tuple[dict[int, str] | None, tuple[int, int] | None]:
    """Return (class names by id, keypoint shape), each from the nearest directory that has it."""
    class_names = keypoint_shape = None
    for directory in _list_dataset_directories(label_directory):
        configs = _read_configs(directory)
        named = {path: config.names_by_id for path, config in configs.items() if config.names}
        if named and class_names is None:
            (path, class_names), *others = named.items()
            for other_path, other_names in others:
                if other_names != class_names:
                    raise MaskrtError(
                        f"{path} and {other_path} list different class names; remove one, or "
                        f"write the names, one per line, to {label_directory / CLASSES_FILE}"
                    )
            log.info("Class names: %s", path)
        shapes = (config.kpt_shape for config in configs.values() if config.kpt_shape)
        keypoint_shape = keypoint_shape or next(shapes, None)
    return class_names, keypoint_shape


def _list_dataset_directories(label_directory: Path) -> list[Path]:
    """Go two levels up only for the layouts root/labels/val and root/val/labels."""
    directory = Path(os.path.abspath(label_directory))  # noqa: PTH100 - symlinks stay unresolved
    is_nested = _SPLIT_NAME.fullmatch(directory.parent.name)
    return [directory, *directory.parents][: 3 if is_nested else 2]


def _read_configs(directory: Path) -> dict[Path, DatasetConfig]:
    """Read the files with standard names or, if there are none, any .yaml and .names files."""
    if paths := [directory / name for name in _STANDARD_FILES if (directory / name).is_file()]:
        return {path: read_config(path) for path in paths}
    configs = {}
    for path in sorted(directory.glob("[!.]*")):
        is_yaml = path.suffix.lower() in YAML_SUFFIXES
        if path.suffix.lower() == ".names" or (is_yaml and _NAMES_KEY.search(read_bytes(path))):
            configs[path] = read_config(path)
    return configs


def read_config(path: Path) -> DatasetConfig:
    if not (text := read_text(path)).strip():
        raise MaskrtError(f"{path} is empty; list the dataset's class names in it, or remove it")
    if path.suffix.lower() not in YAML_SUFFIXES:
        return DatasetConfig([line.strip() for line in text.strip().splitlines()])
    try:
        # BaseLoader keeps every scalar a string, so classes named "no" or "007" stay as written.
        fields = yaml.load(text, yaml.BaseLoader) or {}
        if isinstance(fields, dict):  # CVAT writes `Train` and `Validation`, and others `valid`
            aliases = {
                SPLIT_NAMES.get(key.lower()): value for key, value in fields.items() if value
            }
            fields |= {key: value for key, value in aliases.items() if key and not fields.get(key)}
        return msgspec.convert(fields, DatasetConfig, strict=False)
    except (yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise MaskrtError(f"{path} is not a valid YOLO dataset file: {reason}") from error
