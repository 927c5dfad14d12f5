"""The options that can differ between the images of one batch."""

import csv
from collections.abc import Iterable
from typing import NamedTuple

from maskrt.core.errors import MaskrtError

MAX_INSTANCES = 10_000


class CallOptions(NamedTuple):
    """Validated values, as `Model.make_options` returns them."""

    conf: float
    iou: float
    max_instances: int = MAX_INSTANCES
    class_ids: tuple[int, ...] | None = None  # None keeps every class
    # For trackers: a detector also returns the scores from this to `conf`, with empty masks.
    box_conf: float | None = None

    @property
    def min_score(self) -> float:
        return self.conf if self.box_conf is None else min(self.box_conf, self.conf)

    def require_bounds(self, class_count: int) -> None:
        """The kernels index with these values, and do no bounds checks."""
        if not (
            self.min_score >= 0
            and 1 <= self.max_instances <= MAX_INSTANCES
            and all(0 <= class_id < class_count for class_id in self.class_ids or ())
        ):
            raise MaskrtError(f"{self} is invalid for this model; use its make_options")


def split_class_names(values: Iterable[str]) -> tuple[str, ...]:
    """Each value is a CSV row, so a name that contains a comma can be quoted."""
    rows = csv.reader((" ".join(value.splitlines()) for value in values), skipinitialspace=True)
    try:
        return tuple(name.strip() for row in rows for name in row if name.strip())
    except csv.Error as error:
        raise MaskrtError(f"expected comma-separated names in `classes`: {error}") from error
