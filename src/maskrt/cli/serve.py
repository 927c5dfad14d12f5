import logging
import os
import time
from pathlib import Path
from typing import Any

import click

from maskrt.cli.options import PATH, model_options, ray_options
from maskrt.core.errors import require_extra
from maskrt.core.ray_cluster import configure_ray_environment
from maskrt.serving.limits import BATCH_SIZE, Limits

log = logging.getLogger(__name__)


@click.command("serve")
@click.option(
    "--host",
    default="127.0.0.1",
    help="The address to listen on. Unless it is loopback, set an API key or --no-auth.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 picks a free port.")
@click.option(
    "--api-key-file", type=PATH, help="A file with the API key.  [default: $MASKRT_API_KEY]"
)
@click.option("--no-auth", is_flag=True, help="Accept any client that can connect to the port.")
@click.option("--name", help="The model name under /v2.  [default: the preset or directory name]")
@click.option("--batch-size", default=BATCH_SIZE, help="Maximum images per batch.")
@click.option(
    "--workers",
    type=click.IntRange(1, 256),
    help="Concurrent batches.  [default: 2; on a GPU one per core, up to 8]",
)
@click.option("--max-bytes", default=Limits.max_bytes, help="Maximum request body size.")
@click.option("--max-pixels", default=Limits.max_pixels, help="Maximum pixels per image.")
@click.option("--max-queue", default=Limits.max_queue, help="Maximum images waiting or running.")
@click.option("--timeout", type=float, default=Limits.timeout, help="Client timeout in seconds.")
@ray_options
@click.option(
    "--replicas", type=click.IntRange(1), default=1, help="The number of Ray Serve replicas."
)
@model_options(conf=None)
def serve_command(
    host: str,
    port: int,
    api_key_file: Path | None,
    no_auth: bool,
    name: str | None,
    max_bytes: int,
    max_pixels: int,
    max_queue: int,
    timeout: float,
    ray: bool,
    ray_address: str | None,
    replicas: int,
    **settings: Any,
) -> None:
    """Serve POST /segment and the Open Inference Protocol over HTTP."""
    from maskrt.serving.access import Access

    access = Access.from_environment(api_key_file, no_auth)
    limits = Limits(max_bytes, max_pixels, max_queue, timeout)
    uses_ray = ray or ray_address is not None
    if replicas > 1 and not uses_ray:
        raise click.UsageError("--replicas needs --ray or --ray-address")
    with require_extra("ray" if uses_ray else "serve"):
        from maskrt.serving.server import serving
        from maskrt.serving.service import Service, get_model_name

        if uses_ray:
            configure_ray_environment(ray_address)
            os.environ.setdefault("RAY_LOG_TO_DRIVER", "0")  # read when Ray is imported
            from maskrt.serving.deployment import serve_on_ray

    name = get_model_name(settings["model"], name)
    if uses_ray:
        settings |= {"name": name, "limits": limits}
        with serve_on_ray(ray_address, host, port, access, replicas, **settings) as url:
            _wait_for_signal(name, url)
    else:
        service = Service(name, limits)
        with serving(service, access, host, port) as url:
            service.load(**settings)
            _wait_for_signal(name, url)


def _wait_for_signal(name: str, url: str) -> None:
    try:
        click.echo(f"Serving {name} at {url}")
        while True:
            time.sleep(0.2)  # a signal delivered to another thread does not interrupt the sleep
    except KeyboardInterrupt:  # or SIGTERM
        log.info("Finishing the requests in progress")
