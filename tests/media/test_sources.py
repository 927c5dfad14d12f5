import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from maskrt import MaskrtError
from maskrt.media.video.sources import parse_sources


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("rtsp://admin:hunter2@cam:554/live", "rtsp://cam:554/live"),
        (" RTSP://admin:hun@ter2@[::1]/live\n", "rtsp://[::1]/live"),
        (Path("rtsp://admin:hunter2@cam/live"), "rtsp://cam/live"),
        ("rtsp://admin:hun/te?r#2@cam/live", "rtsp://cam/live"),
        ("http://cam/v?usr=admin&p=hunter2&channel=2", "http://cam/v?channel=2"),
        ("rtsp://cam/user=a_password=hun&ter2?stream=0", "rtsp://cam/user=a_password=***"),
        ("rtsp://cam/live@2", "rtsp://cam/live@2"),
    ],
)
def test_source_name_contains_no_credentials(url, name):
    (source,) = parse_sources([url])
    assert source.name.partition("#")[0] == name and "hun" not in repr(source)


@pytest.mark.parametrize(
    "text",
    [
        "admin:hunter2@cam/live",
        "rtsp//admin:hunter2@cam/live",
        "cam/live?password=hunter2",
        "ftp://admin:hunter2@cam/live",
        "rtsp://admin:hunter2",
        "rtsp://admin:12/hunter2@cam/live",
        "rtsp://admin:a@b/hunter2@cam/live",
    ],
)
def test_malformed_url_is_rejected_without_showing_its_password(text):
    with pytest.raises(MaskrtError) as caught:
        parse_sources([text])
    assert "hunter2" not in str(caught.value) and caught.value.__context__ is None


@given(st.text("ab:/?#&=+ é!$[]", max_size=8), st.sampled_from(["", "%", "%zz"]))
@example("]?", "")  # only a bracket that opens first makes an IPv6 host
def test_password_is_preserved_in_the_address(middle, end):
    password = f"x{middle}z{end}"
    (source,) = parse_sources([f"rtsp://admin:{password}@cam/live"])
    parts = urlsplit(source.address)
    assert (parts.hostname, parts.path, unquote(parts.password)) == ("cam", "/live", password)
    assert source.name == "rtsp://cam/live"


def test_urls_that_differ_in_a_hidden_part_have_distinct_names_in_any_order():
    urls = ["http://cam/v", "http://cam/v?id=1", "http://cam/v?id=2"]
    urls += ["rtsp://cam/password=x&channel=1", "rtsp://cam/password=x&channel=2"]
    names = [source.name for source in parse_sources(urls)]
    assert len(set(names)) == len(urls)
    assert [parse_sources([url])[0].name for url in urls[1:3]] == names[1:3]


def test_urls_that_differ_only_in_credentials_are_numbered():
    urls = ["http://a:x@cam/v", "http://b:y@cam/v", "http://a:x@cam/v"]
    assert [source.name for source in parse_sources(urls)] == ["http://cam/v", "http://cam/v#2"]


@pytest.mark.parametrize(
    ("platform", "camera", "expected"),
    [
        ("linux", 1, ("camera:1", "/dev/video1", "v4l2")),
        ("linux", "/dev/video1", ("camera:1", "/dev/video1", "v4l2")),
        ("darwin", "0", ("camera:0", "0", "avfoundation")),
        ("win32", "video=Front", ("camera:Front", "video=Front", "dshow")),
    ],
)
def test_camera_address_and_driver_follow_the_platform(monkeypatch, platform, camera, expected):
    monkeypatch.setattr(sys, "platform", platform)
    (source,) = parse_sources([camera])
    assert (source.name, source.address, source.driver) == expected


def test_existing_path_is_a_file_regardless_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("0", "12:30@home.mp4"):
        Path(name).touch()
        assert parse_sources([name])[0].path == tmp_path / name
