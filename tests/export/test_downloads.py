import hashlib
import http.server
import threading
from dataclasses import replace

import pytest

from maskrt import MaskrtError
from maskrt.export.presets.downloads import RemoteFile

BODY = b"[net]\nwidth=416\n"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback HTTP server. The first path segment selects its failure mode."""
    monkeypatch.setenv("MASKRT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            failure = self.path.split("/")[1]
            self.send_response(404 if failure == "missing" else 200)
            self.send_header("Content-Length", len(BODY))
            self.end_headers()
            self.wfile.write({"truncated": BODY[:5], "changed": BODY.upper()}.get(failure, BODY))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{httpd.server_port}"
        digest = hashlib.sha256(BODY).hexdigest()
        yield lambda failure: RemoteFile(f"{url}/{failure}/net.cfg", digest), requests
        httpd.shutdown()


def test_downloads_once(server):
    make_remote_file, requests = server
    assert [make_remote_file("ok").fetch().read_bytes() for _ in range(2)] == [BODY] * 2
    assert len(requests) == 1


@pytest.mark.parametrize("failure", ["missing", "truncated", "changed"])
def test_failed_download_leaves_no_file_and_reports_the_target_path(server, failure, tmp_path):
    make_remote_file, requests = server
    download_directory = tmp_path / "cache" / "downloads"
    with pytest.raises(MaskrtError, match=r"as net\.cfg, in .*MASKRT_WEIGHTS") as error:
        make_remote_file(failure).fetch()
    assert str(download_directory) in str(error.value) and not list(download_directory.iterdir())
    (download_directory / "net.cfg").write_bytes(BODY)
    assert make_remote_file(failure).fetch().read_bytes() == BODY and len(requests) == 1


def test_local_weights_directory_takes_precedence_and_is_verified(server, tmp_path, monkeypatch):
    make_remote_file, requests = server
    monkeypatch.setenv("MASKRT_WEIGHTS", str(tmp_path))
    local_file = tmp_path / "net.cfg"
    local_file.write_bytes(b"\xef\xbb\xbf" + BODY.replace(b"\n", b"\r\n") + b"\r\n")
    assert make_remote_file("ok").fetch() == local_file
    local_file.write_bytes(BODY.replace(b"416", b"608"))
    with pytest.raises(MaskrtError, match="not the published file"):
        make_remote_file("ok").fetch()
    assert not requests and b"608" in local_file.read_bytes()


@pytest.mark.parametrize("directory", ["weights", "cache/downloads"])
def test_equivalent_local_file_is_accepted(server, tmp_path, monkeypatch, directory):
    make_remote_file, requests = server
    monkeypatch.setenv("MASKRT_WEIGHTS", str(tmp_path / "weights"))
    (tmp_path / directory).mkdir(parents=True)
    (path := tmp_path / directory / "net.cfg").write_bytes(b"another export")
    hashes = (hashlib.sha256(b"another export").hexdigest(),)
    assert replace(make_remote_file("ok"), equivalent_sha256s=hashes).fetch() == path
    assert not requests and path.read_bytes() == b"another export"
