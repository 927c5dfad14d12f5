"""Everything that needs a real GPU: tests, compute-sanitizer, commands, accuracy and speed.

Run it from a checkout. Each step is a process of its own, so a failure, a crash or a hang does not
stop the others. It takes under ten minutes.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))

TOTAL_TIMEOUT = 570  # seconds
STEP_TIMEOUT = 240
KERNEL_TESTS = ["tests/kernels", "--ignore=tests/kernels/test_cuda_sources.py", "-m", "not slow"]
PIPELINE_TESTS = [
    f"tests/runtime/test_{name}.py" for name in ("gpu", "usd", "mdnn", "segmenters", "call_options")
]
TRACING_TESTS = ["-k", "a_gpu", "tests/core/test_tracing.py"]
TRACING_TESTS += [f"tests/benchmarks/test_{name}.py" for name in ("staged", "harness")]
SANITIZED_TESTS = {
    "kernels": [*KERNEL_TESTS, "-k", "gpu"],
    "pipelines": ["tests/runtime/test_gpu.py", "-k", "equals_the_cpu or larger or layout"],
}
# Skips that the machine cannot avoid: absent data, absent libraries, and tests of the fakes.
ACCEPTED_SKIPS = (
    "needs ../shared",
    "needs mediamtx",
    "needs PyAV",
    "could not import",
    "will not run here",
    "only the fakes",
)

Report = dict[str, Any]
Step = Callable[[Path, float], Report]  # takes its log file and its timeout


def run_process(command: Sequence[object], log_path: Path, timeout: float) -> int:
    search_path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    with log_path.open("w") as log:
        return subprocess.run(
            list(map(str, command)),
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": search_path},
            stdout=log,
            stderr=subprocess.STDOUT,
            timeout=timeout,
        ).returncode


def run_tests(
    arguments: Sequence[str], log_path: Path, timeout: float, wrapper: Sequence[str] = ()
) -> Report:
    """It passes only if tests ran, none failed, and every skip is one of ACCEPTED_SKIPS."""
    xml_path = log_path.with_suffix(".xml")
    pytest = sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={xml_path}"
    status = run_process([*wrapper, *pytest, *arguments], log_path, timeout)
    cases = list(ElementTree.parse(xml_path).iter("testcase"))
    skips = [skip.get("message", "") for case in cases for skip in case.iter("skipped")]
    details = [f"{s.get('message')} {s.text}" for case in cases for s in case.iter("skipped")]
    are_skips_accepted = all(any(text in skip for text in ACCEPTED_SKIPS) for skip in details)
    run_count = len(cases) - len(skips)
    return {
        "ok": status == 0 and run_count > 0 and are_skips_accepted,
        "ran": run_count,
        "skipped": sorted(set(skips)),
    }


def run_measurement(arguments: Sequence[object], log_path: Path, timeout: float) -> Report:
    command = sys.executable, ROOT / "tools" / "gpu_measurements.py", *arguments
    status = run_process(command, log_path, timeout)
    lines = log_path.read_text().strip().splitlines()
    if status:
        return {"ok": False, "error": f"exit status {status}: {''.join(lines[-1:])}"}
    return json.loads(next(line for line in reversed(lines) if line.startswith('{"ok"')))


def run_steps(
    steps: Mapping[str, Step], directory: Path, deadline: float, process_count: int
) -> dict[str, Report]:
    def run_step(name: str) -> Report:
        start = time.monotonic()
        log_path = directory / f"{name.replace(' ', '-')}.log"
        try:
            report = steps[name](log_path, min(STEP_TIMEOUT, max(deadline - start, 0)))
        except Exception as error:
            report = {"ok": False, "error": f"{type(error).__name__}: {error}"}
        report["seconds"] = round(time.monotonic() - start, 1)
        print(name, json.dumps(report), flush=True)
        return report

    with ThreadPoolExecutor(process_count) as pool:
        return dict(zip(steps, pool.map(run_step, steps), strict=True))


def plan_steps(options: argparse.Namespace) -> tuple[dict[str, Step], ...]:
    """The exports, then the checks that may run together, then the timings, which may not."""

    def measure(*arguments: object) -> Step:
        return partial(run_measurement, arguments)

    checks: dict[str, Step] = {}
    for tool in ("racecheck", "memcheck"):
        # Libraries probe the driver with calls that fail by design, so those are not errors.
        sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        sanitizer += ["--report-api-errors=no"]
        for name, tests in SANITIZED_TESTS.items():
            arguments = [*tests, "--hypothesis-profile=few"]
            checks[f"{tool} {name}"] = partial(run_tests, arguments, wrapper=sanitizer)
    checks |= {
        "doctor": measure("command", "doctor"),
        "kernel tests": partial(run_tests, KERNEL_TESTS),
        "pipeline tests": partial(run_tests, PIPELINE_TESTS),
        "tracing tests": partial(run_tests, TRACING_TESTS),
        "video tests": partial(run_tests, ["tests/media/test_nvdec.py"]),
    }
    exports = {}
    timings = {}
    for model in options.model:
        name = Path(model).name
        bundle = options.output / f"{name}-fp16"
        export = "export", model, "--precision=fp16", "--overwrite", "-o", bundle
        exports[f"export {name}"] = measure("command", *export)
        is_detector = name != "mdnn"
        sources = options.coco[0] if options.coco and is_detector else "--samples"
        segment = "segment", sources, "-m", model, "--device=cuda", "--overwrite"
        checks[f"segment {name}"] = measure("command", *segment, "-o", options.output / name)
        if options.coco and is_detector:
            checks[f"accuracy {name}"] = measure("accuracy", bundle, *options.coco)
        timings[f"latency {name}"] = measure("latency", bundle)
        if model == options.model[0] and is_detector and find_spec("ultralytics"):
            timings[f"speedup {name}"] = measure("speedup", bundle)
    return exports, checks, timings


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    def resolve_path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-o", "--output", type=resolve_path, required=True, help="for the report, logs and overlays"
    )
    parser.add_argument(
        "-m", "--model", nargs="*", default=["usd-yolov4-tiny", "mdnn"], help="presets to measure"
    )
    parser.add_argument("--coco", type=resolve_path, nargs=2, metavar=("IMAGES", "JSON"))
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    options = parse_options(argv)
    deadline = time.monotonic() + TOTAL_TIMEOUT
    from maskrt import MaskrtError
    from maskrt.benchmarks.machine import get_versions
    from maskrt.core.threads import get_cpu_count
    from maskrt.runtime.backends.selection import find_gpu, format_gpu_name

    try:
        gpu_name = format_gpu_name(*find_gpu())
    except MaskrtError as error:
        print(f"Nothing was checked: {error}", file=sys.stderr)
        return 1
    options.output.mkdir(parents=True, exist_ok=True)
    exports, checks, timings = plan_steps(options)
    reports = run_steps(exports, options.output, deadline, get_cpu_count())
    # The timings go first, so that a slow check cannot use up their time.
    reports |= run_steps(timings, options.output, deadline, 1)
    reports |= run_steps(checks, options.output, deadline, get_cpu_count())
    report = {"gpu": gpu_name, "versions": get_versions(), "steps": reports}
    (options.output / "report.json").write_text(json.dumps(report, indent=2) + "\n")
    failures = [name for name, step in reports.items() if not step["ok"]]
    print(f"Failed: {', '.join(failures)}" if failures else f"All {len(reports)} steps passed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
