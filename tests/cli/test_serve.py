import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
import pytest

from maskrt import MaskrtError
from maskrt.core.ray_cluster import MULTI_NODE_VARIABLE
from support.serving import (
    TIMEOUT_SECONDS,
    Client,
    make_red_box_png,
    read_response,
    run_serve_command,
    wait_until,
)

KEY = "a-long-secret"


def assert_drains_on_sigterm(process, client):
    """A request that is still being sent gets its response, and then the process exits with 0."""
    with client.start_request(
        b"", length=len(make_red_box_png()), Expect="100-continue"
    ) as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        assert client("/v2/health/ready").status == 200  # by now Ray has routed the first request
        process.terminate()
        while "Finishing" not in (text := process.stdout.readline()):
            assert text, process.output
            process.output += text
        wait_until(lambda: has_stopped_accepting(client))
        connection.sendall(make_red_box_png())
        assert read_response(connection).box == [10, 20, 50, 61]
    output = process.output + process.communicate(timeout=TIMEOUT_SECONDS)[0]
    assert process.returncode == 0 and KEY not in output and "Traceback" not in output, output


def has_stopped_accepting(client):
    try:
        return client("/v2/health/ready").status != 200
    except ConnectionError:
        return True


def list_listening_addresses(process):
    addresses = set()
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            for connection in child.net_connections():
                if connection.status == psutil.CONN_LISTEN:
                    addresses.add(connection.laddr.ip.removeprefix("::ffff:"))
    return addresses


def test_serves_with_a_key_and_drains(red_box_bundle):
    with run_serve_command("-m", red_box_bundle, "--host", "0.0.0.0", "--conf", 0.05, key=KEY) as (
        process,
        client,
    ):
        assert client("/v2/models/bundle/ready").status == 200
        assert len(client("/segment", make_red_box_png()).parse_json()["instances"]) == 2
        assert (
            client(f"/segment?key={KEY}", make_red_box_png(), {"Authorization": ""}).status == 401
        )
        assert_drains_on_sigterm(process, client)


@pytest.mark.slow
def test_serves_on_ray_with_the_same_auth_and_limits(red_box_bundle):
    pytest.importorskip("ray.serve")
    options = "--ray", "--replicas", 2, "--name", "red", "--max-bytes", 9000, "--max-pixels", 20_000
    with run_serve_command("-m", red_box_bundle, *options, key=KEY) as (process, client):
        for right in range(40, 50):
            assert client("/segment", make_red_box_png(right)).box == [10, 20, right, 61]
        line = client(
            "/segment?conf=0.05&classes=decoy&mask_format=polygon", make_red_box_png()
        ).parse_json()
        assert [(i["label"], type(i["mask"])) for i in line["instances"]] == [("decoy", list)]
        assert client("/v2/models/red/ready").status == client("/docs").status == 200
        assert client("/segment", make_red_box_png(), {"Authorization": ""}).status == 401
        assert client("/segment", make_red_box_png(), {"Origin": "http://site.test"}).status == 403
        assert client("/segment", [make_red_box_png(), bytes(9000)]).status == 413
        assert client("/segment", make_red_box_png()[:-60]).status == 400
        with ThreadPoolExecutor(8) as pool:  # concurrent, since Ray picks the least busy replica
            scrape_metrics = partial(pool.map, Client.get_samples, [client] * 8)
            wait_until(
                lambda: len({scrape[0].labels["replica"] for scrape in scrape_metrics()}) == 2
            )
        assert list_listening_addresses(process) == {"127.0.0.1"}
        assert_drains_on_sigterm(process, client)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--host", "0.0.0.0"], "--no-auth"),
        (["--host", "0.0.0.0", "--ray"], "--no-auth"),
        (["--api-key-file", "absent"], "cannot read absent"),
        (["--name", "a/b"], "cannot be part of a URL"),
        (["-m", "absent"], "neither a bundle directory nor a preset"),
        (["--classes", "wedeg"], "did you mean 'wedge'"),
        (["--batch-size", 0], "batch_size must be"),
    ],
    ids=str,
)
def test_startup_error_names_the_cause(
    run_cli, red_box_bundle, options, expected_message, monkeypatch
):
    monkeypatch.delenv("MASKRT_API_KEY", raising=False)
    if "--ray" in options:
        pytest.importorskip("ray.serve")
    assert expected_message in run_cli(
        "serve", "-m", red_box_bundle, "--port", 0, *options, status=1
    )


def test_deployment_rejects_an_unknown_class_before_any_replica_starts(red_box_bundle):
    deployment = pytest.importorskip("maskrt.serving.deployment").deployment
    with pytest.raises(MaskrtError, match="did you mean 'wedge'"):
        deployment(red_box_bundle, classes=["wedeg"])


def test_private_cluster_is_not_started_if_ray_was_imported_in_multi_node_mode(
    run_cli, monkeypatch
):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delenv(MULTI_NODE_VARIABLE)
    assert f"set {MULTI_NODE_VARIABLE}=0" in run_cli("serve", "--ray", status=1)


def test_port_in_use_is_reported(run_cli, red_box_bundle):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        assert "choose another port" in run_cli(
            "serve", "-m", red_box_bundle, "--port", port, status=1
        )


def test_missing_dependency_error_names_the_extra(run_cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "maskrt.serving.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert ".[serve]" in run_cli("serve", status=1)
