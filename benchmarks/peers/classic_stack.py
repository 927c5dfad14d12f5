"""MDNN's postprocessing with pydensecrf, scikit-image, SciPy and scikit-learn.

`make_stage_jobs` also builds maskrt's jobs, so that both get the same inputs.
"""

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).parents[2] / "tests"))

CLUSTER_COUNT = 3


def make_stage_jobs(directory: Path, stack: Mapping[str, Callable[..., Any]]) -> dict[str, Any]:
    """Features are 256 seeded channels, as many as DFCN gives."""
    features = np.random.default_rng(0).random((256, 340, 340), np.float32)
    jobs = {}

    def run_all_stages(image: np.ndarray, saliency: np.ndarray) -> Any:
        return stack["cluster"](image, stack["CRF"](image, saliency) > 0.5, features, CLUSTER_COUNT)

    for index, path in enumerate(sorted(directory.glob("salient*.npz"))):
        inputs = dict(np.load(path))
        for stage, arguments in {
            "CRF": (inputs["image"], inputs["saliency"]),
            "SLIC": (inputs["masked_image"],),
            "Means of 256 features": (features, inputs["labels"]),
            "Affinity": (inputs["means"], inputs["positions"]),
            "Eigenvectors": (inputs["weights"], CLUSTER_COUNT),
            "k-means": (inputs["rows"], inputs["rows"][:, 1], CLUSTER_COUNT),
        }.items():
            jobs[f"{index} {stage}"] = partial(stack[stage], *arguments)
        jobs[f"{index} All, in one run"] = partial(
            run_all_stages, inputs["image"], inputs["saliency"]
        )
    return jobs


if __name__ == "__main__":
    # On problems this small, scikit-learn's and SciPy's thread pools only slow each other down.
    os.environ["OMP_NUM_THREADS"] = "1"
    from worker import serve_jobs

    from support import references

    implementations = {
        "CRF": references.run_dense_crf,
        "SLIC": references.run_slic,
        "Means of 256 features": references.compute_means,
        "Affinity": references.compute_affinity,
        "Eigenvectors": references.compute_eigenvectors,
        "k-means": references.run_kmeans,
        "cluster": references.cluster_region,
    }
    packages = "pydensecrf2", "scikit-image", "scipy", "scikit-learn"
    serve_jobs(lambda directory, threads: make_stage_jobs(directory, implementations), *packages)
