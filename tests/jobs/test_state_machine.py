"""Random sequences of runs, kills, edits, renames, and permission and settings changes.

Each version of each file has a red box with its own right edge, so a line shows which version it
was computed from without relying on the job's fingerprints.
"""

import random
import shutil
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import pytest
from PIL import Image

from support.clips import write_clip
from support.file_operations import deny_reading, restore_snapshot, snapshot_before_operations
from support.networks import make_red_box_image
from support.outputs import read_output_files, read_result_lines, write_image

FRAME_COUNT = 2
INSTANCE_COUNTS = {0.05: 2, 0.25: 1}  # by --conf


@dataclass
class InputFile:
    name: str
    versions: list = field(default_factory=list)  # right edges, oldest first
    is_damaged: bool = False
    is_readable: bool = True
    # A file both renamed and edited between two runs is indistinguishable from a new file.
    is_unchanged: bool = False
    is_renamed: bool = False


class Scenario:
    def __init__(self, seed, run_segment, root, output_directory):
        self.random = random.Random(seed)
        self.run_segment = run_segment
        self.output_directory = output_directory
        self.directory = root / "in"
        self.conf = 0.25
        self.right_edges = count(20, 2)
        self.name_indices = count()
        self.files = [InputFile(name) for name in ("a.png", "b.png", "deep/a.png", "c.mkv")]
        for file in self.files:
            self.write_version(file)
        self.run_job()

    def write_version(self, file):
        path = self.directory / file.name
        right = next(self.right_edges)
        if path.suffix == ".png":
            write_image(path, right)
        else:
            frame = make_red_box_image(96, 128, (10, 20, right, 62))
            write_clip(path, FRAME_COUNT, codec="ffv1", make_image=lambda *_: frame)
        file.versions.append(right)
        file.is_damaged = file.is_unchanged = False

    def edit_file(self):
        if not (file := self.random.choice(self.files)).is_renamed:
            self.write_version(file)

    def damage_file(self):
        if not (file := self.random.choice(self.files)).is_renamed:
            (self.directory / file.name).write_text("damaged")
            file.is_damaged = True
            file.is_unchanged = False

    def change_permission(self):
        file = self.random.choice(self.files)
        file.is_readable = not file.is_readable

    def change_settings(self):
        self.conf = 0.05 if self.conf == 0.25 else 0.25

    def rename_file(self):
        if (file := self.random.choice(self.files)).is_unchanged:
            path = self.directory / file.name
            file.name = f"{next(self.name_indices)}{path.suffix}"
            file.is_renamed = True
            path.rename(self.directory / file.name)

    def rename_directory(self):
        if all(file.is_unchanged for file in self.files):
            name = f"in-{next(self.name_indices)}"
            self.directory = self.directory.rename(self.directory.with_name(name))
            for file in self.files:
                file.is_renamed = True

    def run_command(self):
        """Return the files that could be read, which now have current results."""
        valid_files = [file for file in self.files if file.is_readable and not file.is_damaged]
        options = self.random.choice([[], ["--label-maps"], ["--cutouts", "--no-overlays"]])
        with deny_reading(*(self.directory / f.name for f in self.files if not f.is_readable)):
            self.run_segment(
                *(self.directory, "--conf", self.conf, "--overwrite", *options),
                status=int(valid_files != self.files),
            )
        return valid_files

    def run_job(self):
        valid_files = self.run_command()
        results = self.check_results()
        for file in valid_files:
            file.is_unchanged = True
            file.is_renamed = False
            for line in results[id(file)]:
                assert line["source"] == str(self.directory / file.name)
                assert get_right_edge(line) == file.versions[-1]
                assert len(line["instances"]) == INSTANCE_COUNTS[self.conf]
        self.check_output_files()

    def run_without_overwrite(self):
        """Settings that no earlier run used."""
        if any(not file.is_renamed for file in self.files):
            assert "--overwrite" in self.run_segment(self.directory, "--conf", 0.5, status=1)
            self.check_output_files()

    def run_and_kill(self):
        """Kill at a random file operation, or if the run is shorter than that, at an early one."""
        indices = self.random.randrange(8), self.random.randrange(40), self.random.randrange(120)
        with snapshot_before_operations(self.output_directory, indices) as snapshots:
            self.run_command()
        if snapshots:
            restore_snapshot(snapshots.pop(), self.output_directory)
        for snapshot in snapshots:
            shutil.rmtree(snapshot)

    def check_results(self):
        """Assert that each file has exactly one complete result, and return the lines by file."""
        owners = {right: file for file in self.files for right in file.versions}
        results = defaultdict(list)
        for line in read_result_lines(self.output_directory):
            results[id(owners[get_right_edge(line)])].append(line)
        for file in self.files:
            file_lines = results[id(file)]
            frame_count = FRAME_COUNT if file.name.endswith(".mkv") else 1
            assert [line["frame"] for line in file_lines] == list(range(frame_count))
            assert len({(get_right_edge(n), len(n["instances"])) for n in file_lines}) == 1
            assert "fingerprint" in file_lines[-1]
        return results

    def check_output_files(self):
        """Assert that the files are those that the lines name, and from the same version."""
        expected = {"results.jsonl"}
        for line in read_result_lines(self.output_directory):
            expected |= {line[kind] for kind in ("overlay", "label_map") if kind in line}
            if "cutouts" in line:
                numbers = range(1, len(line["instances"]) + 1)
                expected |= {f"{line['cutouts']}/{number}.png" for number in numbers}
            if "label_map" in line:
                columns = np.nonzero(
                    np.array(Image.open(self.output_directory / line["label_map"])) == 1
                )[1]
                assert 0 < get_right_edge(line) - columns.max() <= 2
        assert set(read_output_files(self.output_directory)) == expected


def get_right_edge(line):
    return round(line["instances"][0]["box"][2])


@pytest.mark.parametrize("seed", range(3))
def test_no_completed_result_is_lost_or_duplicated(run_segment, output_directory, tmp_path, seed):
    scenario = Scenario(seed, run_segment, tmp_path, output_directory)
    weights = {
        scenario.run_job: 4,
        scenario.run_and_kill: 4,
        scenario.run_without_overwrite: 1,
        scenario.edit_file: 3,
        scenario.damage_file: 1,
        scenario.rename_file: 2,
        scenario.rename_directory: 3,
        scenario.change_permission: 1,
        scenario.change_settings: 2,
    }
    for step in scenario.random.choices(list(weights), list(weights.values()), k=40):
        print(step.__name__)  # shown on failure
        step()
        scenario.check_results()
    scenario.run_job()
