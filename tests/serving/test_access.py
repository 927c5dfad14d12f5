import pickle

import pytest

from maskrt import MaskrtError
from maskrt.serving.access import Access
from maskrt.serving.server import resolve_host
from support.serving import make_red_box_png, run_server

KEY = "a-long-secret"


@pytest.fixture(scope="module")
def clients(red_box_bundle):
    with (
        run_server(red_box_bundle) as local,
        run_server(red_box_bundle, Access(KEY)) as authenticated,
        run_server(red_box_bundle, Access(no_auth=True)) as unauthenticated,
    ):
        authenticated.headers = {"Authorization": f"Bearer {KEY}"}
        yield local, authenticated, unauthenticated


@pytest.mark.parametrize(
    ("headers", "statuses"),
    [
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, [200, 200, 200]),
        ({"Host": "[::1]:1"}, [200, 200, 200]),
        ({"Host": "LOCALHOST"}, [200, 200, 200]),
        ({"Host": "site.test", "Origin": "http://site.test"}, [403, 200, 200]),
        ({"Host": "localhost.site.test"}, [403, 200, 200]),
        ({"Host": "127.0.0.1.site.test"}, [403, 200, 200]),
        ({"Host": "[:1"}, [403, 200, 200]),
        ({"Origin": "http://site.test"}, [403, 403, 403]),
        ({"Origin": "null"}, [403, 403, 403]),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, [403, 403, 403]),
        ({"Sec-Fetch-Site": "same-site"}, [403, 403, 403]),
        # The server's own page, behind a proxy that rewrites Host.
        ({"Origin": "https://site.test", "Sec-Fetch-Site": "same-origin"}, [200, 200, 200]),
    ],
    ids=str,
)
def test_cross_site_requests_are_rejected(clients, headers, statuses):
    assert [
        client("/segment", make_red_box_png(), headers).status for client in clients
    ] == statuses


def test_cross_site_navigation_to_the_page_is_allowed(clients):
    assert clients[0]("/", headers={"Sec-Fetch-Site": "cross-site"}).status == 200


@pytest.mark.parametrize("header", ["", "Bearer", f"Bearer {KEY}s", "Bearer é", f"Basic {KEY}"])
def test_every_route_except_health_requires_the_key(clients, header):
    client = clients[1]
    statuses = {}
    paths = client("/openapi.json").parse_json()["paths"]
    paths |= {p.replace("}", "}/versions/1"): paths[p] for p in paths if "{name}" in p}
    for path, methods in paths.items():
        body = make_red_box_png() if "post" in methods else None
        response = client(path.format(name="red-box"), body, {"Authorization": header})
        assert KEY.encode() not in response.body
        statuses[path] = response.status
    assert (statuses.pop("/v2/health/live"), statuses.pop("/v2/health/ready")) == (200, 200)
    assert list(statuses.values()) == [401] * 9


def test_remote_peers_are_rejected_without_a_key():
    for peer in ("127.0.0.1", "::1", "::ffff:127.0.0.1"):
        Access().check_request_origin(peer, "POST", {"host": "localhost"})
    Access(KEY).check_request_origin("192.0.2.1", "POST", {"host": "localhost"})
    with pytest.raises(MaskrtError, match="only localhost"):
        Access().check_request_origin("192.0.2.1", "GET", {"host": "localhost"})


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "::", "[::]", "192.0.2.1"])
def test_non_loopback_host_requires_a_key_or_no_auth(host):
    with pytest.raises(MaskrtError, match=r"MASKRT_API_KEY.*--no-auth"):
        resolve_host(host, Access())
    assert resolve_host(host, Access(KEY)) == resolve_host(host, Access(no_auth=True))
    assert resolve_host("localhost", Access()) == "127.0.0.1"


@pytest.mark.parametrize("file_content", [KEY, f"{KEY}\n", f"\ufeff{KEY} \r\n\r\n"])
def test_key_file_may_have_a_bom_and_trailing_whitespace(file_content, tmp_path):
    (tmp_path / "key").write_bytes(file_content.encode())
    access = Access.from_environment(tmp_path / "key")
    access.check_key(KEY)
    assert access.needs_key and KEY.encode() not in pickle.dumps(access)


@pytest.mark.parametrize("key", ["", " \n", "two secrets", "sécret"])
def test_invalid_key_error_does_not_contain_the_key(key, monkeypatch):
    monkeypatch.setenv("MASKRT_API_KEY", key)
    with pytest.raises(MaskrtError, match="one word") as error:
        Access.from_environment()
    assert "cret" not in str(error.value)
