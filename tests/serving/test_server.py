import base64
import gc
import io
import json
import logging
import socket
import struct
import time
import tracemalloc
import urllib.error
import urllib.request
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from PIL import Image

import maskrt
from maskrt.serving import schemas
from maskrt.serving import service as service_module
from maskrt.serving.limits import Limits
from maskrt.serving.server import serving
from support.networks import make_red_box_image
from support.serving import (
    BlockingPipeline,
    Client,
    encode_image,
    make_red_box_png,
    read_response,
    run_server,
    wait_until,
)

MAX_BYTES = 1_000_000
POST_PREFIX = b"POST /segment HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def client(red_box_bundle):
    with run_server(red_box_bundle, max_bytes=MAX_BYTES, max_pixels=100_000, max_queue=5) as client:
        yield client


@pytest.fixture(autouse=True)
def assert_queue_empties(client):
    yield
    wait_until(
        lambda: (
            client.get_metric("maskrt_queued_bytes")
            == client.get_metric("maskrt_queued_images")
            == 0
        )
    )


def make_png_with_header_size(width, height):
    """Return a small PNG whose header declares `width` and `height`."""
    header = b"IHDR" + struct.pack(">II", width, height) + make_red_box_png()[24:29]
    return (
        make_red_box_png()[:12]
        + header
        + struct.pack(">I", zlib.crc32(header))
        + make_red_box_png()[33:]
    )


def enqueue_behind_blocked_request(client, pipeline, bodies, stack):
    """Return the sockets of a request that blocks the worker and of `bodies`, queued behind it."""
    connections = [stack.enter_context(client.start_request(make_red_box_png()))]
    wait_until(lambda: pipeline.batch_sizes)
    for body in bodies:
        connections.append(stack.enter_context(client.start_request(body)))
        wait_until(lambda: len(client.service.get_batcher()._pending_jobs) == len(connections) - 1)
    return connections


def test_response_matches_the_segment_command(client, red_box_bundle, run_cli, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    body = encode_image(make_red_box_image(96, 128, (10, 20, 50, 61)), "JPEG", exif=exif)
    (tmp_path / "a.jpg").write_bytes(body)
    run_cli(
        "segment", tmp_path / "a.jpg", "-m", red_box_bundle, "-o", tmp_path / "out", "--no-overlays"
    )
    line = json.loads((tmp_path / "out" / "results.jsonl").read_text())
    line.pop("fingerprint", None)  # of the file, for resuming
    assert (line["width"], len(line["instances"])) == (96, 1)
    # curl --data-binary sends this Content-Type.
    response = client("/segment", body, {"Content-Type": "application/x-www-form-urlencoded"})
    assert response.parse_json() == line | {"source": "request"}
    assert client("/segment", [body[:99], body[99:]]).body == response.body
    assert (
        schemas.Line(**response.parse_json()).model_dump(mode="json", exclude_unset=True)
        == response.parse_json()
    )


def test_overlay_is_added_on_request(client, red_box_bundle):
    media_type, _, data = (
        client("/segment?overlay=true", make_red_box_png()).parse_json()["overlay"].partition(",")
    )
    overlay = np.array(Image.open(io.BytesIO(base64.b64decode(data))), float)
    assert media_type == "data:image/jpeg;base64"
    assert (
        abs(
            overlay - maskrt.load(red_box_bundle)(make_red_box_png()).plot(make_red_box_png())
        ).mean()
        < 4
    )


@pytest.mark.parametrize("shape", [(1, 65_535), (65_535, 1)], ids=str)
def test_overlay_is_scaled_to_the_jpeg_limit(client, shape):
    line = client("/segment?overlay=true", encode_image(np.zeros(shape, np.uint8))).parse_json()
    overlay = Image.open(io.BytesIO(base64.b64decode(line["overlay"].partition(",")[2])))
    assert (line["height"], line["width"]) == shape
    assert (overlay.height, overlay.width) == tuple(min(side, 65_500) for side in shape)


def test_concurrent_clients_get_their_own_responses(red_box_bundle):
    with run_server(red_box_bundle, workers=2) as client, ThreadPoolExecutor(16) as pool:
        rights = range(30, 126)
        boxes = pool.map(lambda right: client("/segment", make_red_box_png(right)).box, rights)
        assert list(boxes) == [[10, 20, right, 61] for right in rights]


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "expected_message"),
    [
        ("/segment", b"", {}, 400, "not one of JPEG"),
        ("/segment", make_red_box_png()[:-60], {}, 400, "truncated"),
        (
            "/segment",
            make_png_with_header_size(1000, 101),
            {},
            413,
            "1000x101: the limit is 100,000 pixels",
        ),
        ("/segment", make_png_with_header_size(1, 70_000), {}, 413, "65,535 a side"),
        ("/segment", make_png_with_header_size(60_000, 60_000), {}, 413, "100,000 pixels"),
        ("/segment", bytes(MAX_BYTES + 1), {}, 413, "max_bytes=1,000,000"),
        ("/segment", [bytes(MAX_BYTES), b"0"], {}, 413, "max_bytes=1,000,000"),
        (
            "/segment",
            make_red_box_png(),
            {"Content-Type": "multipart/form-data"},
            415,
            "--data-binary",
        ),
        (
            "/segment",
            zlib.compress(make_red_box_png()),
            {"Content-Encoding": "deflate"},
            415,
            "uncompressed",
        ),
        ("/segment?threads=2", make_red_box_png(), {}, 400, "'threads'"),
        ("/segment?overlay=maybe", make_red_box_png(), {}, 400, "'overlay'"),
        ("/segment", None, {}, 405, "see /docs"),
        ("/v2/models/other/infer", b"{}", {}, 404, "has 'red-box'"),
        ("/v2/models/red-box/versions/2", None, {}, 404, "version 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_response_names_the_cause(client, path, body, headers, status, expected_message):
    response = client(path, body, headers)
    assert response.status == status and expected_message in response.parse_json()["error"]


def test_request_exactly_at_the_limits_is_accepted(client):
    body = encode_image(make_red_box_image(100, 1000, (0, 0, 500, 50)))
    assert client("/segment", body.ljust(MAX_BYTES, b"\0")).box == [0, 0, 500, 50]


def test_paths_and_urls_are_not_accepted_as_images(client, tmp_path):
    (tmp_path / "a.png").write_bytes(make_red_box_png())
    unknown_route_count = client.get_metric("maskrt_request_seconds_count", route="other")
    for name in (str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri(), f"{client.url}/a.png"):
        tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [name]}
        assert client("/segment", name.encode()).status == 400
        assert client("/v2/models/red-box/infer", json.dumps({"inputs": [tensor]})).status == 400
    assert client.get_metric("maskrt_request_seconds_count", route="other") == unknown_route_count


def test_oversized_content_length_is_rejected_before_the_body(client):
    with client.start_request(b"", length=MAX_BYTES + 1) as connection:
        assert read_response(connection).status == 413


def test_client_without_keep_alive_receives_its_error_response(client):
    urlopen = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    assert json.load(urlopen(f"{client.url}/segment", make_red_box_png()))["width"] == 128
    with pytest.raises(urllib.error.HTTPError, match="413"):
        urlopen(f"{client.url}/segment", bytes(30 * MAX_BYTES))


def test_body_of_an_http_2_upgrade_request_is_kept(client):
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    assert client("/segment", make_red_box_png(), headers).box == [10, 20, 50, 61]


def test_pending_requests_are_batched_and_a_full_queue_rejects(client):
    with BlockingPipeline(client) as pipeline, ExitStack() as stack:
        connections = enqueue_behind_blocked_request(
            client, pipeline, map(make_red_box_png, range(51, 55)), stack
        )
        rejected = read_response(stack.enter_context(client.start_request(b"", length=1000)))
        assert (rejected.status, rejected.headers["Retry-After"]) == (503, "1")
        assert client("/v2/health/ready").status == 200
        pipeline.release_event.set()
        assert [read_response(connection).box[2] for connection in connections] == [
            50,
            51,
            52,
            53,
            54,
        ]
    assert pipeline.batch_sizes == [1, 4]


def test_batch_is_limited_to_max_pixels(client):
    bodies = [
        encode_image(make_red_box_image(100, width, (0, 0, 5, 5))) for width in (500, 500, 1000, 10)
    ]
    with BlockingPipeline(client) as pipeline, ExitStack() as stack:
        connections = enqueue_behind_blocked_request(client, pipeline, bodies, stack)
        pipeline.release_event.set()
        assert [
            read_response(connection).parse_json()["width"] for connection in connections[1:]
        ] == [500, 500, 1000, 10]
    assert pipeline.batch_sizes == [1, 2, 1, 1]


def test_failing_image_does_not_fail_the_rest_of_its_batch(client):
    bodies = [
        make_red_box_png(51),
        make_red_box_png()[:-60],
        encode_image(make_red_box_image(9, 77, (0, 0, 5, 5))),
        make_red_box_png(52),
    ]
    with BlockingPipeline(client) as pipeline, ExitStack() as stack:
        pipeline.failing_width = 77
        connections = enqueue_behind_blocked_request(client, pipeline, bodies, stack)
        pipeline.release_event.set()
        _, first, damaged, failing, last = map(read_response, connections)
    assert (first.box[2], damaged.status, failing.status, last.box[2]) == (51, 400, 500, 52)
    assert pipeline.batch_sizes == [1, 3, 1, 1, 1] and b"private" not in failing.body


def test_disconnect_removes_the_request_from_the_queue(client):
    with BlockingPipeline(client) as pipeline, ExitStack() as stack:
        first, disconnecting, remaining = enqueue_behind_blocked_request(
            client, pipeline, [make_red_box_png(51), make_red_box_png(52)], stack
        )
        disconnecting.close()
        wait_until(lambda: client.get_metric("maskrt_queued_images") == 2)
        pipeline.release_event.set()
        assert (read_response(first).box[2], read_response(remaining).box[2]) == (50, 52)
    assert pipeline.batch_sizes == [1, 1]


def test_slow_clients_reserve_only_the_bytes_received(client):
    with ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(client.start_request(b"0", length=MAX_BYTES))
        wait_until(lambda: client.get_metric("maskrt_queued_bytes") == 20)
        assert client("/segment", make_red_box_png()).status == 200


@pytest.mark.parametrize("is_chunked", [False, True])
def test_stalled_uploads_are_evicted_when_another_request_needs_their_memory(client, is_chunked):
    body = make_red_box_png().ljust(MAX_BYTES, b"\0")
    with ExitStack() as stack:
        uploads = [
            stack.enter_context(client.start_request(body[:-9], MAX_BYTES)) for _ in range(8)
        ]
        wait_until(lambda: client.get_metric("maskrt_queued_bytes") == 8 * (MAX_BYTES - 9))
        for upload in uploads:
            upload.sendall(b"\0")  # too little to count as progress
        assert client("/segment", [body] if is_chunked else body).status == 200
        assert client.get_metric("maskrt_queued_bytes") == 7 * (MAX_BYTES - 8)
        statuses = []
        for upload in uploads:
            upload.sendall(bytes(8))
            statuses.append(read_response(upload).status)
    assert sorted(statuses) == [200] * 7 + [408]


def test_complete_bodies_are_never_evicted_and_their_total_size_is_bounded(red_box_bundle):
    body = make_red_box_png().ljust(10_000, b"\0")
    with (
        run_server(red_box_bundle, max_bytes=len(body)) as client,
        BlockingPipeline(client) as pipeline,
        ExitStack() as stack,
    ):
        connections = [stack.enter_context(client.start_request(body)) for _ in range(8)]
        wait_until(lambda: client.get_metric("maskrt_queued_images") == 8)
        assert (
            client("/segment", make_red_box_png()).status
            == client("/segment", [make_red_box_png()]).status
            == 503
        )
        pipeline.release_event.set()
        assert [read_response(connection).status for connection in connections] == [200] * 8


@pytest.mark.parametrize(("version", "request_count"), [(b"1.0", 1), (b"1.1", 1), (b"1.1", 3)])
def test_client_that_half_closes_receives_every_response(client, version, request_count):
    request = (
        POST_PREFIX.replace(b"1.1", version)
        + b"Content-Length: %d\r\n\r\n" % len(make_red_box_png())
        + make_red_box_png()
    )
    expected_body = client("/segment", make_red_box_png()).body
    with BlockingPipeline(client) as pipeline, client.open_socket() as connection:
        connection.sendall(request * request_count)
        connection.shutdown(socket.SHUT_WR)
        wait_until(lambda: pipeline.batch_sizes)
        pipeline.release_event.set()
        connection.settimeout(30)  # less than the server's timeout
        with connection.makefile("rb") as stream:
            *responses, remainder = stream.read().split(expected_body)
    assert [response[:17] for response in responses] == [b"HTTP/1.1 200 OK\r\n"] * request_count
    assert remainder == b""


def test_half_closed_client_receives_responses_to_complete_requests_only(client):
    with client.open_socket() as connection:
        get_request = b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n"
        connection.sendall(get_request * 2 + POST_PREFIX + b"Content-Length: 100\r\n\r\n0")
        connection.shutdown(socket.SHUT_WR)
        connection.settimeout(30)  # less than the server's timeout
        with connection.makefile("rb") as stream:
            data = stream.read()
    assert data.count(b"HTTP/1.1 200 OK") == 2 and data.endswith(b'{"live":true}')


@pytest.mark.parametrize("is_app_reading", [False, True])
def test_malformed_chunk_gets_one_response_and_logs_no_error(client, is_app_reading, monkeypatch):
    errors = []
    monkeypatch.setattr(
        logging.getLogger("uvicorn.error"), "error", lambda *a, **_: errors.append(a)
    )
    data = POST_PREFIX + b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n"
    with client.open_socket() as connection:
        if is_app_reading:
            connection.sendall(data)
            wait_until(lambda: client.get_metric("maskrt_queued_bytes") == 1)
            data = b""
        connection.sendall(data + b"no size\r\n")
        assert read_response(connection).status == 400
        assert client.get_metric("maskrt_queued_bytes") == 0
    assert not errors


def test_large_response_is_flushed_before_the_connection_closes(client):
    path = "/static-offline-docs/swagger-ui-bundle.js"
    response = client(path, headers={"Connection": "close"})
    assert len(response.body) > 1_000_000 and response.body == client(path).body


def test_client_that_half_closes_within_its_body_is_disconnected(client):
    with client.start_request(b"0", length=100) as connection:
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1) == b""


@pytest.mark.parametrize(
    "prefix",
    [b"", make_red_box_png()[:-60], make_png_with_header_size(1000, 101), make_red_box_png()],
    ids=len,
)
def test_bodies_are_freed_without_garbage_collection(client, prefix):
    def send_requests():
        body = prefix.ljust(MAX_BYTES, b"\0")
        return {client("/segment", body).status, client("/segment", [body, b"0"]).status}

    gc.disable()
    tracemalloc.start()
    try:
        assert all(413 in send_requests() for _ in range(8))
        assert tracemalloc.get_traced_memory()[0] < 5 * MAX_BYTES
    finally:
        tracemalloc.stop()
        gc.enable()


def test_slow_clients_time_out(red_box_bundle):
    def is_disconnected(connection):
        with suppress(ConnectionError):
            connection.sendall(b"a")
            connection.settimeout(0.02)
            try:
                return not connection.recv(1)
            except TimeoutError:
                return False
        return True

    with run_server(red_box_bundle, timeout=1) as client, ExitStack() as stack:
        silent, trickling = (stack.enter_context(client.open_socket()) for _ in range(2))
        stalled = stack.enter_context(client.start_request(b"0", length=100))
        trickling.sendall(POST_PREFIX + b"X: ")
        wait_until(lambda: is_disconnected(trickling))
        assert silent.recv(1) == b"" and read_response(stalled).status == 408


def test_header_size_is_limited(client):
    with client.open_socket() as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nX: " + b"a" * 66_000)
        assert read_response(connection).status == 400


@pytest.mark.parametrize(
    ("prefix", "status"),
    [
        (b"GET / HTTP/1.1\r\nX: ", 400),
        (b"not HTTP\r\n\r\n", 400),
        (POST_PREFIX + b"Transfer-Encoding: chunked\r\n\r\nno size\r\n", 400),
        (POST_PREFIX + b"Content-Length: 30000000\r\n\r\n", 413),
        (POST_PREFIX + b"Content-Length: 30000000\r\nConnection: close\r\n\r\n", 413),
        (b"POST /segment HTTP/1.0\r\nContent-Length: 30000000\r\n\r\n", 413),
        (b"PUT /segment HTTP/1.0\r\nContent-Length: 30000000\r\n\r\n", 405),
    ],
    ids=["endless header", "not HTTP", "bad chunk", "keep-alive", "close", "HTTP 1.0", "PUT"],
)
def test_client_that_is_still_sending_receives_its_error_response(client, prefix, status):
    with client.open_socket() as connection:
        connection.sendall(prefix + b"a" * 30_000_000)  # more than the sockets' buffers hold
        assert read_response(connection).status == status


def test_rejected_client_that_keeps_sending_times_out(red_box_bundle):
    with run_server(red_box_bundle, timeout=0.5) as client, client.open_socket() as connection:
        connection.sendall(b"not HTTP\r\n\r\n")
        with pytest.raises(ConnectionError):
            wait_until(lambda: connection.sendall(b"a"))


def test_idle_rejected_client_does_not_block_shutdown(red_box_bundle):
    with ExitStack() as stack, run_server(red_box_bundle, timeout=60) as client:
        start_time = time.monotonic()
        connection = stack.enter_context(
            client.start_request(b"", length=10**9, Connection="close")
        )
        assert read_response(connection).status == 413 and connection.recv(1) == b""
    assert time.monotonic() - start_time < 60  # so the timeout is not what ended it


def test_server_is_live_immediately_and_ready_after_warm_up(red_box_bundle, monkeypatch):
    def get_statuses():
        paths = "/v2/health/live", "/v2/health/ready", "/v2/models/red-box/ready"
        return [client(path).status for path in paths] + [
            client("/segment", make_red_box_png()).status
        ]

    service = service_module.Service("red-box")
    warm_up_statuses = []
    monkeypatch.setattr(
        service_module, "warm_up", lambda model: warm_up_statuses.append(get_statuses())
    )
    with serving(service) as url:
        client = Client(url)
        service.load(red_box_bundle, device="cpu", workers=1)
        assert warm_up_statuses == [[200, 503, 503, 503]] and get_statuses() == [200] * 4


def test_metrics_count_requests_and_time_each_stage(client):
    def get_counts():
        stages = "queue", "read_image", "pre", "network", "post", "post/nms", "write_answer"
        return np.array(
            [client.get_metric("maskrt_stage_seconds_count", stage=stage) for stage in stages]
            + [client.get_metric("maskrt_batch_size_sum")]
            + [
                client.get_metric("maskrt_request_seconds_count", route="segment", status=status)
                for status in ("200", "400")
            ]
        )

    before = get_counts()
    for path, body in [("/segment", make_red_box_png())] * 2 + [
        ("/segment", b"?"),
        ("/unknown-path", None),
    ]:
        client(path, body)
    assert (get_counts() - before).tolist() == [2] * 9 + [1]
    assert client.get_metric("maskrt_stage_seconds_sum", stage="network") > 0
    assert b"unknown-path" not in client("/metrics").body


@pytest.mark.parametrize(
    "limit", [{"max_bytes": 0}, {"timeout": float("nan")}, {"max_pixels": 10**9}], ids=str
)
def test_invalid_limits_are_rejected(limit):
    with pytest.raises(maskrt.MaskrtError, match=next(iter(limit))):
        service_module.Service("red-box", Limits(**limit))
