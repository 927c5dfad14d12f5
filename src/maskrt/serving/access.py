"""Authentication and origin checks."""

import hmac
import ipaddress
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from maskrt.core.errors import MaskrtError
from maskrt.core.files import StrPath, compute_sha256, read_text
from maskrt.serving.limits import HttpError

KEY_VARIABLE = "MASKRT_API_KEY"
_REMOTE_ACCESS_HINT = f"set an API key ({KEY_VARIABLE} or --api-key-file), or pass --no-auth"


class Access:
    """Allows clients that send `api_key`, any client with `no_auth`, or else localhost only."""

    def __init__(self, api_key: str | None = None, no_auth: bool = False) -> None:
        if api_key is not None and no_auth:
            raise MaskrtError(
                f"--no-auth conflicts with an API key; remove it or unset {KEY_VARIABLE}"
            )
        if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
            raise MaskrtError(
                "the API key must be one word of ASCII characters, and not empty; "
                "generate one with: openssl rand -hex 24"
            )
        # Only a hash is kept, so that the key is in no traceback and no stored deployment.
        self._key_hash = None if api_key is None else compute_sha256(api_key.encode())
        self._is_local_only = api_key is None and not no_auth

    @classmethod
    def from_environment(cls, key_file: StrPath | None = None, no_auth: bool = False) -> "Access":
        key = os.environ.get(KEY_VARIABLE) if key_file is None else read_text(key_file)
        return cls(key and key.strip(), no_auth)

    @property
    def needs_key(self) -> bool:
        return self._key_hash is not None

    def check_listen_address(self, address: str) -> None:
        if self._is_local_only and not is_loopback(address):
            raise MaskrtError(f"{address} is not a loopback address: {_REMOTE_ACCESS_HINT}")

    def check_request_origin(self, peer: str, method: str, headers: Mapping[str, str]) -> None:
        """Reject remote peers of a localhost-only server, and cross-site browser requests."""
        host = headers.get("host", "localhost")
        # DNS rebinding can resolve any name to 127.0.0.1, but the Host header keeps that name.
        if self._is_local_only and not (is_loopback(peer) and _is_loopback_host(host)):
            raise HttpError(
                403,
                f"this server accepts only localhost; for other addresses {_REMOTE_ACCESS_HINT}",
            )
        # Browsers send Sec-Fetch-Site only to localhost and over HTTPS; proxies preserve it.
        if "sec-fetch-site" in headers:
            is_same_origin = headers["sec-fetch-site"] in ("same-origin", "none")
        else:
            is_same_origin = (
                "origin" not in headers or headers["origin"].partition("://")[2] == host
            )
        if not is_same_origin and method not in ("GET", "HEAD"):
            raise HttpError(403, "cross-site requests are not allowed; use the page at /")

    def check_key(self, key: str | None) -> None:
        if self._key_hash and not hmac.compare_digest(
            self._key_hash, compute_sha256((key or "").encode())
        ):
            problem = "invalid" if key else "missing"
            raise HttpError(401, f"{problem} API key; send the header Authorization: Bearer KEY")


def is_loopback(address: str) -> bool:
    with suppress(ValueError):
        parsed = ipaddress.ip_address(address)
        return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback
    return False


def _is_loopback_host(host: str) -> bool:
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or is_loopback(name)
    return False
