"""The same server as a Ray Serve deployment: each replica has the app, a model and a queue."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve

from maskrt.api import open_bundle
from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath
from maskrt.core.ray_cluster import connect_to_cluster, restrict_replica_to_loopback
from maskrt.export.presets.registry import get_preset_names
from maskrt.runtime.settings import DEFAULT_MODEL, Settings
from maskrt.serving.access import Access
from maskrt.serving.app import create_app
from maskrt.serving.limits import Limits
from maskrt.serving.server import format_url, open_listener, resolve_host
from maskrt.serving.service import Service, get_model_name

log = logging.getLogger(__name__)

_APPLICATION_NAME = "maskrt"
_LOGGING_CONFIG = {"enable_access_log": False, "log_level": "WARNING"}


def deployment(
    model: StrPath = DEFAULT_MODEL,
    *,
    replicas: int = 1,
    name: str | None = None,
    access: Access | None = None,
    limits: Limits | None = None,
    device: str = "auto",
    threads: int | None = None,
    workers: int | None = None,
    **settings: Any,
) -> Any:
    """Return an application for `serve.run`. Other keywords are those of `maskrt.load`.

    Each replica reserves `threads` cores, by default one, and a GPU if it runs on one.
    """
    name = get_model_name(model, name)
    limits = limits or Limits()
    access = access or Access.from_environment()
    # Validate here: an error in a replica would be buried in a remote traceback.
    Settings(threads=threads, **settings).resolve(open_bundle(model).manifest)
    model = model if model in get_preset_names() else Path(model).resolve()
    resources = _get_replica_resources(device, threads)

    def create_replica_app() -> FastAPI:
        restrict_replica_to_loopback()
        replica = serve.get_replica_context().replica_id.unique_id
        service = Service(name, limits, replica=replica)
        service.load(model, device=device, threads=resources["CPU"], workers=workers, **settings)
        return create_app(service, access)

    return serve.deployment(
        serve.ingress(create_replica_app)(),
        name="server",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": resources["CPU"], "num_gpus": resources["GPU"]},
        # Ray's proxy buffers a queued body of any size, so requests pass directly to the
        # replicas, whose limits then apply.
        max_ongoing_requests=16 * limits.max_queue,
        max_queued_requests=replicas * limits.max_queue,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=limits.timeout,
        max_constructor_retry_count=2,
        logging_config=_LOGGING_CONFIG,
    ).bind()


def _get_replica_resources(device: str, threads: int | None) -> dict[str, int]:
    is_gpu_detected = device == "auto" and ray.is_initialized() and "GPU" in ray.cluster_resources()
    return {"CPU": threads or 1, "GPU": int(device == "cuda" or is_gpu_detected)}


@contextmanager
def serve_on_ray(
    cluster_address: str | None, host: str, port: int, access: Access, replicas: int, **options: Any
) -> Iterator[str]:
    """Deploy, and yield the URL once every replica is ready. On exit, drain and remove them."""
    address = resolve_host(host, access)
    if cluster_address is None or port == 0:
        with open_listener(address, port) as listener:
            port = listener.getsockname()[1]
    connect_to_cluster(cluster_address)
    try:
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        application = deployment(access=access, replicas=replicas, **options)
        resources = _get_replica_resources(options["device"], options["threads"])
        resource_text = " and ".join(
            f"{count} {resource}" for resource, count in resources.items() if count
        )
        if cluster_address is None:  # an external cluster may autoscale
            for resource, count in resources.items():
                if count * replicas > (total := ray.cluster_resources().get(resource, 0)):
                    raise MaskrtError(
                        f"{replicas} replicas need {count * replicas} {resource}s, and this "
                        f"machine has {total:g}; reduce --replicas"
                    )
        if serve.status().proxies or serve.status().applications:
            raise MaskrtError(
                "Ray Serve already runs on this cluster, with its own host and port; "
                "add to it with serve.run and maskrt.serving.deployment.deployment"
            )
        log.info("Waiting for replicas on Ray: %d, each with %s", replicas, resource_text)
        with _deploy_application(application, address, port):
            yield format_url(address, port)
    finally:
        ray.shutdown()


@contextmanager
def _deploy_application(application: Any, address: str, port: int) -> Iterator[None]:
    try:
        try:
            serve.start(
                http_options={"host": address, "port": port}, logging_config=_LOGGING_CONFIG
            )
            serve.run(application, name=_APPLICATION_NAME)
        except (RuntimeError, ray.exceptions.RayError) as error:
            application_status = serve.status().applications.get(_APPLICATION_NAME)
            messages = (
                "".join(status.message for status in application_status.deployments.values())
                if application_status
                else ""
            )
            cause = (messages or repr(error)).strip().splitlines()[-1]  # the rest is a traceback
            raise MaskrtError(f"Ray Serve cannot start the server: {cause}") from error
        yield
    finally:
        serve.delete(_APPLICATION_NAME)  # waits for the requests in progress
        if not serve.status().applications:
            serve.shutdown()
