"""Each source has one result, whatever happens to its name."""

import shutil
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from support.clips import write_clip
from support.file_operations import deny_reading, observe_file_operations
from support.outputs import read_output_files, read_result_lines, write_image, write_truncated_clip


def get_overlays(output_directory, directory):
    """Return each line's source, relative to `directory`, and its overlay."""
    prefix = f"{directory}/"
    return sorted(
        (line["source"].removeprefix(prefix), line["overlay"])
        for line in read_result_lines(output_directory)
    )


@pytest.mark.parametrize("leaves_link", [False, True])
def test_a_renamed_directory_keeps_one_result_for_each_file(
    run_segment, output_directory, tmp_path, leaves_link
):
    old_directory, new_directory = tmp_path / "old", tmp_path / "new"
    for name in ("a.png", "b.png", "deep/a.png"):  # identical content
        write_image(old_directory / name)
    write_clip(old_directory / "c.mp4", 2)
    run_segment(old_directory)
    expected = get_overlays(output_directory, old_directory)
    old_directory.rename(new_directory)
    if leaves_link:
        old_directory.symlink_to(new_directory)
    assert "for 4 of these inputs" in run_segment(new_directory, "--conf", 0.5, status=1)
    write_image(new_directory / "0.png")
    assert "Images: 1. Frames: 0. Already done: 4. Renamed: 4" in run_segment(new_directory)
    assert get_overlays(output_directory, new_directory) == [("0.png", "0.overlay.jpg"), *expected]


def test_edited_and_unreadable_files_follow_their_renamed_directory(
    run_segment, output_directory, tmp_path
):
    for index in range(4):
        write_image(tmp_path / f"old/{index}.png", right=50 + index)
    run_segment(tmp_path / "old")
    directory = (tmp_path / "old").rename(tmp_path / "new")
    write_image(directory / "0.png", right=90)
    with deny_reading(directory / "1.png"):
        run_segment(directory, status=1)
    actual = sorted(
        (line["source"], line["instances"][0]["box"][2])
        for line in read_result_lines(output_directory)
    )
    assert actual == [(f"{directory}/{i}.png", right) for i, right in enumerate([90, 51, 52, 53])]


def test_another_directory_with_the_same_names_replaces_nothing(
    run_segment, output_directory, tmp_path
):
    for name, right in (("monday", 60), ("tuesday", 70)):
        shutil.rmtree(tmp_path / "monday", ignore_errors=True)
        (
            write_image(tmp_path / name / "logo.png"),
            write_image(tmp_path / name / "1.png", right=right),
        )
        run_segment(tmp_path / name)
    assert sorted(
        line["instances"][0]["box"][2] for line in read_result_lines(output_directory)
    ) == [50, 60, 70]


def test_a_copy_is_another_source_and_no_file_is_read_twice(
    run_segment, output_directory, tmp_path
):
    original = write_image(tmp_path / "in/a.png")
    run_segment(original)
    copy = shutil.copy(original, tmp_path / "in/b.png")
    opened_paths = []
    with observe_file_operations(lambda _, path: opened_paths.append(path)):
        run_segment(original.parent)
    assert [line["source"] for line in read_result_lines(output_directory)] == [
        str(original),
        str(copy),
    ]
    assert (opened_paths.count(original), opened_paths.count(copy)) == (1, 1)


@contextmanager
def serve_videos(videos):
    """Serve `videos`, a dict from query to bytes, on loopback, and yield their common URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            data = videos[self.path.partition("?")[2]]
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/video"
        finally:
            server.shutdown()


def test_urls_that_differ_in_their_query_are_separate_sources(
    run_segment, output_directory, tmp_path
):
    videos = {
        f"id={count}&token=hunter2": write_clip(tmp_path / "a.mkv", count).read_bytes()
        for count in (2, 3)
    }
    first_query, second_query = videos
    with serve_videos(videos) as url:
        output = "".join(run_segment(f"{url}?{query}") for query in [*videos, second_query])
        expected = read_output_files(output_directory)
        output += run_segment(f"{url}?{first_query}", "--conf", 0.5, status=1)
        assert "--conf was" in output
        videos[first_query] = write_truncated_clip(tmp_path / "a.mp4", 10).read_bytes()
        output += run_segment(f"{url}?{first_query}", status=1)
    assert read_output_files(output_directory) == expected and len(expected) == 3
    sources = [line["source"] for line in read_result_lines(output_directory)]
    assert sources == [sources[0]] * 2 + [sources[2]] * 3 and sources[0] != sources[2]
    stored = b"".join(bytes(path) + path.read_bytes() for path in output_directory.iterdir())
    assert b"hunter2" not in stored + output.encode()
