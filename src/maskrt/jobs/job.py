"""A job's state: its store, its recipe and its counts."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from maskrt.core.errors import MaskrtError
from maskrt.instances import MaskFormat
from maskrt.jobs.identity import UNHASHED, SourceMatcher, hash_file, make_fingerprint
from maskrt.jobs.recipe import Recipe, describe_difference, load_recipes, save_recipe
from maskrt.jobs.store import ResultStore, Writer, open_store
from maskrt.media.file_discovery import Listing
from maskrt.media.outputs.results import Line

log = logging.getLogger(__name__)


@dataclass
class Job:
    store: ResultStore
    image_recipe_hash: str
    video_recipe_hash: str
    kinds: Sequence[str]  # of output file
    mask_format: MaskFormat
    rename_count: int = 0
    instance_count: int = 0
    image_count: int = 0
    frame_count: int = 0
    dropped_count: int = 0
    up_to_date_count: int = 0
    failed_inputs: set[str] = field(default_factory=set)

    def select_kinds(
        self, path: Path, recipe_hash: str, content_hash: str | None = None
    ) -> Sequence[str] | None:
        """Return the kinds of output to write for `path`, or None if it is up to date.

        Without `content_hash`, the file is read only if it has complete results.
        """
        record = self.store.results.get_record(str(path))
        if not (record and record.complete and record.fingerprint.startswith(recipe_hash)):
            return self.kinds
        try:
            content_hash = content_hash or hash_file(path)
        except MaskrtError:  # reported when it is segmented
            return self.kinds
        fingerprint = make_fingerprint(recipe_hash, content_hash)
        if content_hash == UNHASHED or record.fingerprint != fingerprint:
            return self.kinds
        intact_kinds = self.store.get_intact_kinds(record.source)
        if intact_kinds.issuperset(self.kinds):
            self.up_to_date_count += 1
            return None
        return sorted(intact_kinds.union(self.kinds))  # adding a kind removes no other

    def write_result(self, writer: Writer, line: Line, files: Mapping[str, bytes]) -> None:
        writer.write(line, files)
        self.instance_count += len(line["instances"])

    def report_failure(self, source: str, error: object, is_replaced: bool = False) -> None:
        """`is_replaced` says that the stored lines of `source` are, or will be, from this run."""
        has_earlier_results = not is_replaced and self.store.results.get_record(source)
        log.error(
            "Failed: %s%s", error, "; its earlier results are kept" * bool(has_earlier_results)
        )
        self.failed_inputs.add(source)


@contextmanager
def open_job(
    directory: Path,
    inputs: Listing,
    urls: Collection[str],
    image_recipe: Recipe,
    video_recipe: Recipe,
    kinds: Sequence[str],
    overwrite: bool,
) -> Iterator[Job]:
    """Raise before any work if, without `overwrite`, another recipe's results would be replaced."""
    with open_store(directory, inputs) as store:
        with closing(SourceMatcher(store.results, inputs, urls)) as matcher:
            if not overwrite:
                _check_recipes(directory, matcher.recipe_counts, image_recipe, video_recipe)
            if matcher.rename_count:
                store.rename_sources(matcher.get_new_source)
        save_recipe(directory, image_recipe)
        save_recipe(directory, video_recipe)
        mask_format = image_recipe.settings.get("mask_format", "rle")
        yield Job(
            store, image_recipe.hash, video_recipe.hash, kinds, mask_format, matcher.rename_count
        )


def _check_recipes(
    directory: Path,
    recipe_counts: Mapping[tuple[str, bool], int],
    image_recipe: Recipe,
    video_recipe: Recipe,
) -> None:
    earlier_recipes = load_recipes(directory)
    conflict_counts: Counter[str] = Counter()  # by difference
    for (recipe_hash, is_video), count in recipe_counts.items():
        recipe = video_recipe if is_video else image_recipe
        if recipe_hash not in ("", recipe.hash):
            conflict_counts[describe_difference(earlier_recipes.get(recipe_hash), recipe)] += count
    if conflict_counts:
        raise MaskrtError(
            f"{directory} has results for {conflict_counts.total()} of these inputs from another "
            f"model or other settings ({'; '.join(conflict_counts)}); pass --overwrite to replace "
            "them, or use another output directory"
        )
