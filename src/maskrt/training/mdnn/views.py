"""Plans the mixture of views that the `mdnn` preset's heads are trained on."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from maskrt.training.mdnn.composites import make_composite
from maskrt.training.mdnn.framing import make_close_up, make_empty_view
from maskrt.training.mdnn.sources import Sample, Source, TrainingSet, augment_sample

# Generated views for each crop of a salient image.
_COMPOSITES_PER_CROP = 0.25
_CLOSE_UPS_PER_CROP = 0.3
_EMPTY_VIEWS_PER_CROP = 0.07
_GROUP_REPEATS = 4  # few images have a group
# A small dataset is cropped repeatedly until it gives this many views.
_MIN_CROP_COUNT = 2000

View = Callable[[], Sample]
ViewGenerator = Callable[[np.random.Generator], Sample]


def plan_views(
    datasets: Sequence[TrainingSet],
    views_per_image: int | None,
    side: int,
    rng: np.random.Generator,
) -> list[View]:
    """Return shuffled views. The first of `datasets` has the salient images."""
    salient_set, *other_sets = datasets
    sources = salient_set.sources
    views_per_image = views_per_image or min(-(-_MIN_CROP_COUNT // len(sources)), 20)
    cropped_sources = list(sources)
    for dataset in other_sets:
        cropped_sources += dataset.sources + dataset.groups * _GROUP_REPEATS
    generators: list[ViewGenerator] = [
        partial(_load_random_crop, source) for source in cropped_sources * views_per_image
    ]
    for generate, ratio in (
        (partial(make_composite, datasets, side), _COMPOSITES_PER_CROP),
        (partial(make_close_up, sources), _CLOSE_UPS_PER_CROP),
        (partial(make_empty_view, sources, side), _EMPTY_VIEWS_PER_CROP),
    ):
        generators += [generate] * round(ratio * views_per_image * len(sources))
    return [
        partial(_generate_with_seed, generators[index], int(rng.integers(2**32)))
        for index in rng.permutation(len(generators))
    ]


def _load_random_crop(source: Source, rng: np.random.Generator) -> Sample:
    return augment_sample(source(), rng)


def _generate_with_seed(generate: ViewGenerator, seed: int) -> Sample:
    return generate(np.random.default_rng(seed))
