"""Start or join a Ray cluster."""

import logging
import os
import signal
import sys
import threading
from typing import Any

from maskrt.core.errors import MaskrtError, require_extra

# "0" selects Ray's single-node mode, the default on macOS, in which it listens on loopback only.
MULTI_NODE_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


def configure_ray_environment(address: str | None) -> None:
    """Set the environment for the cluster at `address`. Call this before importing Ray."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address is not None:
        return
    if "ray" in sys.modules and os.environ.get(MULTI_NODE_VARIABLE) != "0":
        raise MaskrtError(
            "cannot restrict a private Ray cluster to loopback after Ray has been imported; "
            f"set {MULTI_NODE_VARIABLE}=0 before the import"
        )
    os.environ.update({MULTI_NODE_VARIABLE: "0", "RAY_USAGE_STATS_ENABLED": "0"})


def connect_to_cluster(address: str | None) -> None:
    """Join the cluster at `address`, or start a private one on loopback if `address` is None.

    `ray.shutdown()` and process exit both disconnect, and stop a private cluster.
    """
    configure_ray_environment(address)
    with require_extra("ray"):
        import ray

    if ray.is_initialized():
        raise MaskrtError("this process already uses a Ray cluster; call ray.shutdown() first")
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        if address is None:
            _start_private_cluster(ray)
        else:
            ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        action = f"join the Ray cluster at {address}" if address else "start a Ray cluster"
        raise MaskrtError(f"cannot {action}: {error}") from error
    finally:
        # Ray's SIGTERM handler would stop the cluster before the work in progress has drained.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)


def _start_private_cluster(ray: Any) -> None:
    from unittest import mock  # slow to import

    # Ray's API server queries the cloud providers' metadata hosts even with the dashboard and usage
    # statistics disabled, and no public option prevents that. If Ray renames this private method,
    # the patch raises before any process starts.
    with mock.patch("ray._private.node.Node.start_api_server", _skip_api_server):
        # "local" overrides RAY_ADDRESS and any cluster that `ray start` left on this machine.
        ray.init("local", include_dashboard=False, logging_level=logging.ERROR)


def _skip_api_server(node: Any, **options: Any) -> None:
    node._webui_url = ""


def restrict_replica_to_loopback() -> None:
    """In a private cluster, bind this Serve replica's gRPC port to loopback.

    Call this from the replica's constructor. Ray Serve opens that port afterwards on all
    interfaces, unpickles what it receives there, and has no public option for the address.
    """
    if os.environ.get(MULTI_NODE_VARIABLE) != "0":
        return
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, "127.0.0.1:0")
