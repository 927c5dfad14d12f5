"""The Numba compilation options of all CPU loops."""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from maskrt.core.files import get_cache_directory

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., object])

# These allow sums to vectorise, and keep the semantics of NaN and infinity.
_FASTMATH_FLAGS = {"contract", "reassoc", "nsz", "arcp"}


def jit(function: F, fastmath: set[str] | bool = False) -> F:
    """Compile serial code that releases the GIL; Numba's thread pool aborts on concurrent calls."""
    dispatcher = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath)(function)
    if not _try_enable_caching(dispatcher):
        # Neither the package nor the home directory is writable, as in many containers.
        numba.config.CACHE_DIR = str(get_cache_directory() / "numba")
        if not _try_enable_caching(dispatcher):
            _warn_cache_unwritable()
    return cast(F, dispatcher)


def jit_fast(function: F) -> F:
    """Like `jit`, but the compiler may reorder floating-point arithmetic."""
    return jit(function, _FASTMATH_FLAGS)


def _try_enable_caching(dispatcher: Any) -> bool:
    try:
        dispatcher.enable_caching()
    except RuntimeError:
        return False
    return True


@functools.cache
def _warn_cache_unwritable() -> None:
    log.warning(
        "Loops are compiled at every start because %s is not writable; "
        "set MASKRT_CACHE to a writable directory",
        get_cache_directory(),
    )
