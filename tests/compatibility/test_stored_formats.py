"""Files that maskrt 0.1.0 wrote open whole and give the same results. Never regenerate them."""

import json
from pathlib import Path

import msgspec
import pytest

import maskrt

TESTS = Path(__file__).parents[1]
DATA = Path(__file__).parent / "data" / "0.1.0"
JOB = TESTS / "jobs" / "data" / "job-0.1.0"
BENCH_FILE = TESTS / "cli" / "bench_format_1.json"
BUNDLES = [DATA / "usd", DATA / "mdnn-boxes", DATA / "mdnn-spectral", JOB / "bundle"]


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_contains(actual, expected):
    """Later versions may add keys, but must keep every stored value."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


@pytest.mark.parametrize("bundle", BUNDLES, ids=lambda path: path.name)
def test_every_manifest_field_is_read(bundle):
    actual = json.loads(msgspec.json.encode(maskrt.load(bundle, "cpu").manifest))
    assert_contains(actual, json.loads((bundle / "manifest.json").read_text()))


@pytest.mark.parametrize(
    "case",
    read_json_lines(DATA / "expected.jsonl"),
    ids=lambda case: "-".join([case["bundle"], *case["settings"]]),
)
def test_bundle_gives_the_released_results(case):
    model = maskrt.load(DATA / case["bundle"], "cpu", **case["settings"])
    # 0.1.0 scored box votes on every seventh pixel of an instance; now every pixel counts.
    score_tolerance = 5e-3 if case["bundle"] == "mdnn-boxes" else 1e-5
    for name, expected_records in case["results"].items():
        assert expected_records
        records = model(DATA / "images" / name).records()
        for actual, expected in zip(records, expected_records, strict=True):
            assert actual == expected | {
                "score": pytest.approx(expected["score"], abs=score_tolerance),
                "box": pytest.approx(expected["box"], abs=1.5e-3),  # records round to 0.001
            }


def test_segment_gives_the_released_lines(run_cli, tmp_path):
    run_cli("segment", JOB / "in", "-m", JOB / "bundle", "--device", "cpu", "-o", tmp_path)

    def index_lines(directory):  # a later line for the same frame replaces an earlier one
        lines = read_json_lines(directory / "results.jsonl")
        return {(Path(line.pop("source")).name, line["frame"]): line for line in lines}

    actual = index_lines(tmp_path)
    expected = index_lines(JOB / "output")
    assert len(expected) == 7
    for line in expected.values():  # tests/jobs checks that these older hashes still resume
        line.pop("fingerprint", None)
    assert_contains(actual, expected)


def test_bench_file_is_rewritten_without_loss(run_cli, tmp_path):
    run_cli("bench", "--saved", BENCH_FILE, "--json", tmp_path / "copy.json")
    actual = json.loads((tmp_path / "copy.json").read_text())
    assert_contains(actual, json.loads(BENCH_FILE.read_text()))
