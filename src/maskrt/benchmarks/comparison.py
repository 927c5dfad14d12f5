"""Compares runs with a baseline, and separates regressions from measurement noise."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from maskrt.benchmarks.runs import Run
from maskrt.core.errors import MaskrtError

MAX_AP_DROP = 0.002  # AP is deterministic, but engines round differently
_NOISE_SIGMAS = 3


class Change(NamedTuple):
    """`slowdown`, `noise_margin` and `tolerance` are fractions of the baseline's time."""

    baseline: Run
    current: Run
    slowdown: float
    noise_margin: float  # the largest change that noise explains
    tolerance: float  # the largest slowdown that the user accepts
    ap_change: float | None  # current minus baseline
    mismatched_fields: list[str]  # of the workloads; if any, the runs are not comparable

    @property
    def threshold(self) -> float:
        return max(self.tolerance, self.noise_margin)

    @property
    def regressed(self) -> bool:
        has_ap_dropped = (self.ap_change or 0) < -MAX_AP_DROP
        return not self.mismatched_fields and (self.slowdown > self.threshold or has_ap_dropped)

    @property
    def is_inconclusive(self) -> bool:
        """Whether noise exceeds `tolerance` and could hide a slowdown that also exceeds it."""
        return (
            not self.mismatched_fields
            and self.noise_margin > self.tolerance
            and self.tolerance - self.noise_margin < self.slowdown <= self.noise_margin
        )

    def __str__(self) -> str:
        if self.mismatched_fields:
            return f"not comparable, since these differ: {', '.join(self.mismatched_fields)}"
        if self.is_inconclusive:
            outcome = "too noisy to tell"
        elif abs(self.slowdown) <= self.threshold:
            outcome = "within the noise"
        else:
            outcome = "slower" if self.slowdown > 0 else "faster"
        message = f"time {self.slowdown:+.1%}, {outcome} (±{self.threshold:.1%})"
        if self.ap_change is not None:
            message += f"; AP {100 * self.ap_change:+.1f}"
        if self.baseline.machine != self.current.machine:
            message += "; on other hardware"
        return f"REGRESSION: {message}" if self.regressed else message


def compare_runs(
    baseline_runs: Sequence[Run], runs: Sequence[Run], tolerance: float
) -> list[Change]:
    """Compare each run with the baseline run of the same model, engine and batch size.

    Without such a run, use the baseline's only run, or the one at the same index.
    """
    changes = []
    for index, run in enumerate(runs):
        matches = [other for other in baseline_runs if _get_run_key(other) == _get_run_key(run)]
        if not matches and len(baseline_runs) not in (1, len(runs)):
            raise MaskrtError(
                f"none of the baseline's {len(baseline_runs)} runs has model={run.model!r}, "
                f"engine={run.engine!r} and batch_size={run.workload.batch_size}; "
                "pass a baseline with that run, or with a single run"
            )
        baseline = matches[0] if matches else baseline_runs[index % len(baseline_runs)]
        expected = msgspec.structs.asdict(baseline.workload)
        actual = msgspec.structs.asdict(run.workload)
        changes.append(
            Change(
                baseline,
                run,
                slowdown=run.total_ms / baseline.total_ms - 1,
                noise_margin=_NOISE_SIGMAS * math.hypot(baseline.noise, run.noise),
                tolerance=tolerance,
                ap_change=None if baseline.ap is None or run.ap is None else run.ap - baseline.ap,
                mismatched_fields=[name for name in expected if expected[name] != actual[name]],
            )
        )
    return changes


def check_no_regression(changes: Sequence[Change]) -> None:
    """Raise unless every run is comparable with its baseline and conclusively no worse."""
    if any(change.mismatched_fields for change in changes):
        raise MaskrtError("the baseline has a different workload; use its images and settings")
    if any(change.regressed for change in changes):
        raise MaskrtError("worse than the baseline by more than the tolerance and the noise")
    for change in changes:
        if change.is_inconclusive:
            raise MaskrtError(
                f"too noisy to tell: the noise margin of ±{change.noise_margin:.1%} exceeds "
                f"--tolerance {100 * change.tolerance:g}; rerun with more --runs or on a quiet "
                f"machine (noise: baseline {change.baseline.noise:.1%}, "
                f"current {change.current.noise:.1%})"
            )


def _get_run_key(run: Run) -> tuple[str, str, int]:
    return run.model, run.engine, run.workload.batch_size
