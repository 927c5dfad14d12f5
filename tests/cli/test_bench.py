import json
from html.parser import HTMLParser
from pathlib import Path

import pytest

from maskrt.benchmarks.runs import read_runs, to_json
from support.stages import build_staged_detector

# Users have files in this format, so never regenerate it.
FORMAT_1_PATH = Path(__file__).with_name("bench_format_1.json")
FAST_OPTIONS = "--runs", 5, "--warmup", 0, "--no-cold-start", "--threads", 1


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def write_runs(tmp_path):
    """Return a function that writes the format 1 run with overrides; several give a list."""

    def write_file(name, *changes):
        runs = [json.loads(FORMAT_1_PATH.read_text()) | change for change in changes or [{}]]
        (tmp_path / name).write_text(json.dumps(runs if len(runs) > 1 else runs[0]))
        return tmp_path / name

    return write_file


def test_report_covers_every_model_and_batch_size(run_cli, red_box_bundle, tmp_path):
    build_staged_detector(tmp_path).write(tmp_path / "detector")
    outputs = "--json", tmp_path / "a.json", "--html", tmp_path / "a.html"
    models = "-m", tmp_path / "detector", "-m", red_box_bundle, "--batch-size", 1, "--batch-size", 2
    output = " ".join(run_cli("bench", *models, *FAST_OPTIONS, *outputs).split())
    runs = json.loads((tmp_path / "a.json").read_text())
    assert [result["workload"]["batch_size"] for result in runs] == [1, 2, 1, 2]
    assert list(runs[0]["stages_ms"]) == ["pre", "backbone", "neck", "head", "post"]
    assert 0 < runs[0]["e_index"] <= runs[0]["e_index_legacy"] < 1 and "overlays" not in runs[0]
    page = ParsedPage(tmp_path / "a.html")
    for text in (output, page.text):
        assert all(f"{result['total_ms']:.2f}" in text for result in runs)
        assert "A slower backbone raises" in text and "has no E-Index" in text
    links = [a[name] for _, a in page.tags for name in ("src", "href") if name in a]
    assert len(links) == 4 and all(link.startswith("data:image/jpeg") for link in links)
    run_cli("bench", "--saved", tmp_path / "a.json", *outputs)  # its own reports may be replaced
    assert json.loads((tmp_path / "a.json").read_text()) == runs


def test_format_1_round_trips(write_runs):
    assert json.loads(to_json(read_runs(FORMAT_1_PATH))) == json.loads(FORMAT_1_PATH.read_text())
    assert read_runs(write_runs("later.json", {"a later field": 1})) == read_runs(FORMAT_1_PATH)


@pytest.mark.parametrize(
    ("overrides", "status", "expected_message"),
    [
        ({"total_ms": 21.5}, 0, "+7.5%, within the noise"),
        ({"total_ms": 15}, 0, "-25.0%, faster"),
        ({"total_ms": 23}, 1, "REGRESSION: time +15.0%, slower"),
        ({"total_ms": 23, "noise": 0.08}, 1, "+15.0%, too noisy to tell"),
        ({"total_ms": 20, "noise": 0.08}, 1, "+0.0%, too noisy to tell"),
        ({"total_ms": 17, "noise": 0.08}, 0, "-15.0%, within the noise"),
        ({"total_ms": 30, "noise": 0.08}, 1, "REGRESSION: time +50.0%, slower"),
        ({"ap": 0.199}, 0, "AP -0.1"),
        ({"ap": 0.19, "total_ms": 10}, 1, "REGRESSION"),
        ({"machine": {"cpu": "another"}}, 0, "on other hardware"),
    ],
)
def test_fail_on_regression_exit_status(run_cli, write_runs, overrides, status, expected_message):
    files = "--baseline", FORMAT_1_PATH, "--saved", write_runs("new.json", overrides)
    assert expected_message in run_cli("bench", *files, "--fail-on-regression", status=status)
    run_cli("bench", *files)


def test_noisy_measurement_fails_and_suggests_a_rerun(run_cli, write_runs):
    noisy_path = write_runs("noisy.json", {"noise": 0.08})
    for baseline_path, saved_path in ((FORMAT_1_PATH, noisy_path), (noisy_path, FORMAT_1_PATH)):
        arguments = (
            "bench",
            "--fail-on-regression",
            "--baseline",
            baseline_path,
            "--saved",
            saved_path,
        )
        output = run_cli(*arguments, status=1)
        assert "more --runs or on a quiet machine" in output and "REGRESSION" not in output
        assert "within the noise" in run_cli(*arguments, "--tolerance", 25)


def test_runs_match_their_baseline_and_different_workloads_fail(run_cli, write_runs):
    a, b = {"model": "a", "total_ms": 10}, {"model": "b", "total_ms": 100}
    arguments = (
        "bench",
        "--fail-on-regression",
        "--baseline",
        write_runs("old.json", a, b),
        "--saved",
    )
    assert run_cli(*arguments, write_runs("new.json", b, a)).count("time +0.0%") == 2
    assert "none of the baseline's" in run_cli(*arguments, write_runs("new.json"), status=1)
    other = {"workload": json.loads(FORMAT_1_PATH.read_text())["workload"] | {"conf": 0.9}}
    assert "these differ: conf" in run_cli(*arguments, write_runs("new.json", a | other), status=1)


def test_names_are_escaped_in_html_and_terminal_output(run_cli, write_runs, tmp_path):
    name = "\"'><script>alert(1)</script><img src=x onerror=alert(1)>{{ 7*7 }}"
    fields = dict.fromkeys(("model", "engine", "precision", "ap_kind", "date"), name + "\x1b[2J")
    fields |= {"stages_ms": {name: 3}, "parts_ms": {name: 1}, "machine": {name: name}}
    files = "--saved", write_runs("a.json", fields), "--baseline", FORMAT_1_PATH
    assert "\\x1b[2J" in run_cli("bench", *files, "--html", tmp_path / "a.html")
    page = ParsedPage(tmp_path / "a.html")
    assert name in page.text and not {"script", "img"} & {tag for tag, _ in page.tags}
    assert {key for _, attributes in page.tags for key in attributes} <= set(
        "lang charset name content http-equiv class style title id scope colspan".split()
    )


def test_unrelated_files_are_not_overwritten(run_cli, write_runs, tmp_path):
    (user_file := tmp_path / "mine").write_text('{"images": []}')
    baseline_path = write_runs("old.json")
    for arguments in (
        ("--json", user_file),
        ("--html", user_file),
        ("--html", baseline_path),
        ("--json", tmp_path),
        ("--json", user_file / "a.json"),
        ("--json", baseline_path, "--baseline", baseline_path),
        ("--json", tmp_path / "x", "--html", tmp_path / "x"),
    ):
        run_cli("bench", "--saved", write_runs("new.json", {"total_ms": 1}), *arguments, status=1)
    assert user_file.read_text() == '{"images": []}' and read_runs(baseline_path) == read_runs(
        FORMAT_1_PATH
    )


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "is not a valid"),
        ("[]", "is not a valid"),
        ('{"bench_format": 2}', "upgrade maskrt"),
        (FORMAT_1_PATH.read_text().replace('"total_ms": 20.0', '"total_ms": 0'), "total_ms"),
    ],
    ids=["empty", "no runs", "newer", "no time"],
)
def test_invalid_baseline_file_raises_error(run_cli, tmp_path, content, expected_message):
    (tmp_path / "a.json").write_text(content)
    assert expected_message in run_cli("bench", "--baseline", tmp_path / "a.json", status=1)


def test_ineffective_options_are_rejected(run_cli):
    assert "omit --model" in run_cli("bench", "--saved", FORMAT_1_PATH, "-m", "x", status=1)
    assert "needs --baseline" in run_cli("bench", "--fail-on-regression", status=1)
