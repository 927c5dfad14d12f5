"""The model and settings that determine a source's results."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from maskrt.core.files import compute_sha256, write_atomically
from maskrt.core.labels import resolve_class_ids
from maskrt.core.manifest import Manifest

RECIPES = ".maskrt-recipes.json"
_UNHASHED_SETTINGS = ("model", "batch_size", "threads")
# Hashed even when None. Any other setting is hashed only when set, so that adding an option
# does not change the hashes in existing output directories.
_BASE_SETTINGS = ("device", "engine", "conf", "iou", "max_instances", "count", "clustering")
_DEFAULT_OPTIONS = {"track": False, "frame_stride": 1, "mask_format": "rle"}  # these count as unset
_HASH_VERSION = "0.1.0"  # of the hash's input, not of maskrt: results survive an upgrade


class Recipe(msgspec.Struct, frozen=True):
    hash: str
    model: str  # as the user named it
    model_hash: str
    settings: dict[str, Any]


def make_recipe(manifest: Manifest, settings: Mapping[str, Any]) -> Recipe:
    """`settings` are the keywords of `maskrt.load`, and any option that changes the lines."""
    settings = dict(settings)
    if settings.get("conf") is None:
        settings["conf"] = manifest.default_conf
    if settings.get("classes") is not None:  # "person,car" and "2,0" are the same job
        settings["classes"] = resolve_class_ids(settings["classes"], manifest.labels)
    # It has its files' hashes. Its default threshold counts only through `settings`.
    model_json = msgspec.structs.replace(manifest, checks=(), conf=None).to_json()
    hashed_settings = {
        name: value
        for name, value in settings.items()
        if name in _BASE_SETTINGS
        or (name not in _UNHASHED_SETTINGS and value not in (None, _DEFAULT_OPTIONS.get(name)))
    }
    settings_json = json.dumps([_HASH_VERSION, hashed_settings], sort_keys=True)
    return Recipe(
        compute_sha256(model_json + settings_json.encode())[:16],
        str(settings["model"]),
        compute_sha256(model_json)[:8],
        json.loads(settings_json)[1],
    )


def load_recipes(directory: Path) -> dict[str, Recipe]:
    """Return the recipes used in `directory` by hash. They serve only error messages."""
    try:
        return msgspec.convert(json.loads((directory / RECIPES).read_bytes()), dict[str, Recipe])
    except (FileNotFoundError, ValueError, msgspec.ValidationError):
        return {}


def save_recipe(directory: Path, recipe: Recipe) -> None:
    recipes = load_recipes(directory)
    if recipe.hash not in recipes:
        with write_atomically(directory / RECIPES) as partial_path:
            partial_path.write_text(
                json.dumps(msgspec.to_builtins(recipes | {recipe.hash: recipe}))
            )


def describe_difference(earlier: Recipe | None, current: Recipe) -> str:
    if earlier is None:
        return (
            "the output directory has only a hash of their model and settings; a preset whose "
            "weights changed in a maskrt upgrade counts as another model"
        )
    differences = []
    if earlier.model_hash != current.model_hash:
        differences.append(
            f"--model was {earlier.model}, now {current.model}"
            if earlier.model != current.model
            else f"the bundle of {current.model} has changed from {earlier.model_hash} to "
            f"{current.model_hash}, as after an export or a maskrt upgrade"
        )
    for name in sorted(earlier.settings.keys() | current.settings.keys()):
        old, new = (_format_setting(recipe, name) for recipe in (earlier, current))
        if old != new:
            differences.append(f"--{name.replace('_', '-')} was {old}, now {new}")
    return "; ".join(differences)


def _format_setting(recipe: Recipe, name: str) -> str:
    value = recipe.settings.get(name, _DEFAULT_OPTIONS.get(name))
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "unset" if value is None or value is False else "set" if value is True else str(value)
