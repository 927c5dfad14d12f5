"""The exception type for user errors."""

from collections.abc import Iterator
from contextlib import contextmanager


class MaskrtError(Exception):
    """An error the user can fix. The message names the actual value, the expected and the fix."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import to a MaskrtError that names the extra to install.

    For CuPy, `extra` is "cuda": the error then names the extra for this machine's CUDA version.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        from maskrt.core.environment import format_install_advice  # slow to import

        raise MaskrtError(
            f"{error.name} is not installed; {format_install_advice(extra)}"
        ) from error
