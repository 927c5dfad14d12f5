import os
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskrt import MaskrtError
from maskrt.media.file_discovery import Listing, find_images
from support.file_operations import deny_reading
from support.outputs import write_image


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@given(
    st.sets(st.lists(st.sampled_from(["a", "a-b", "B", "é"]), min_size=1, max_size=3).map(tuple))
)
def test_order_is_that_of_a_sorted_walk(tmp_path_factory, names):
    root = tmp_path_factory.mktemp("tree")
    expected = []
    create_files(root, *("/".join(parts) + ".png" for parts in {("z",), *names}))
    for directory, subdirectories, file_names in os.walk(root):
        subdirectories.sort()
        expected += [Path(directory, name) for name in sorted(file_names)]
    assert list(find_images([root, root])) == [(p, p.relative_to(root)) for p in expected]


def test_linked_directories_are_followed_once(tmp_path):
    create_files(tmp_path, "in/real/a.png", "storage/b.heic", "sibling.png")
    links = {
        "in/alias": "in/real",
        "in/first": "storage",
        "in/second": "storage",
        "in/parent": ".",
        "storage/back": "in",
        "storage/itself": "storage",
        "in/unmounted": "absent",
        "in/loop": "in/loop",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(tmp_path / target)
    with closing(Listing([tmp_path / "in"])) as listing:
        assert list(listing.list_files()) == [
            (tmp_path / "storage/b.heic", Path("first/b.heic")),
            (tmp_path / "in/real/a.png", Path("real/a.png")),
        ]
        skipped = listing.describe_skipped()
    assert skipped.startswith("7 (link to a parent directory: 3, ")
    assert "directory already listed: 2" in skipped and "broken link: 2" in skipped


def test_segment_counts_the_files_that_it_skips(run_cli, red_box_bundle, tmp_path):
    create_files(tmp_path / "in", "a.CR2", "b.cr2", "c.cr2", "IMG1", "IMG2", ".DS_Store")
    arguments = "segment", tmp_path / "in", "-m", red_box_bundle, "-o", tmp_path / "out"
    expected = "6 (suffix .cr2: 3, no suffix: 2, hidden: 1)"
    assert f"skipped: {expected}" in run_cli(*arguments, status=1)
    write_image(tmp_path / "in/d.png")
    assert f"Skipped: {expected}" in run_cli(*arguments)


def test_a_dataset_with_an_unreadable_directory_is_rejected(tmp_path):
    create_files(tmp_path, "a.png", "private/b.png")
    with deny_reading(tmp_path / "private"), pytest.raises(MaskrtError, match="cannot list"):
        list(find_images([tmp_path]))
