"""The server's request limits, and the error that rejects a request."""

from dataclasses import dataclass

from maskrt.core.errors import MaskrtError

BATCH_SIZE = 4
MAX_SIDE = 65_535  # JPEG's limit. Above it, memory use scales with the longer side, not the area.
_MAX_BUFFERED_BODIES = 8


@dataclass(frozen=True)
class Limits:
    max_bytes: int = 32_000_000  # in one request's body
    max_pixels: int = 52_000_000  # in one image
    max_queue: int = 64  # images that are waiting or running
    timeout: float = 60  # seconds for a client to send a request, and to read its response

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < float("inf"):
                raise MaskrtError(f"{name} must be above zero and finite, got {value!r}")

    @property
    def max_total_bytes(self) -> int:
        """The maximum total size of all buffered request bodies."""
        return _MAX_BUFFERED_BODIES * self.max_bytes


class HttpError(MaskrtError):
    """Rejects a request with the HTTP `status`. Any other MaskrtError maps to 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
