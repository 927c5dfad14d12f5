"""Permission errors and process kills, simulated with an audit hook.

Tests may run as root, which `chmod` does not restrict, and a subprocess takes seconds to start.
"""

import errno
import functools
import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

_EVENTS = {"open", "os.scandir", "os.rename", "os.remove", "os.mkdir", "os.rmdir"}
_listeners = []


@functools.cache
def _install_hook():
    def dispatch_event(event, arguments):
        if _listeners and event in _EVENTS and not isinstance(arguments[0], int | None):
            for listener in _listeners:
                listener(event, Path(os.fsdecode(arguments[0])))

    sys.addaudithook(dispatch_event)  # it cannot be removed


@contextmanager
def observe_file_operations(listener):
    """Call `listener(event, path)` before each operation."""
    _install_hook()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def deny_reading(*paths):
    def check_permission(event, path):
        if path in paths and event in ("open", "os.scandir"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))

    return observe_file_operations(check_permission)


@contextmanager
def snapshot_before_operations(directory, indices):
    """Yield a list that gains a copy of `directory` before each numbered file operation in it.

    A copy is what SIGKILL would have left at that point.
    """
    snapshots = []
    operation_count = 0
    is_copying = False

    def take_snapshot(event, path):
        nonlocal operation_count, is_copying
        # shutil.rmtree passes names relative to a directory descriptor.
        if is_copying or (path.is_absolute() and directory not in path.parents):
            return
        operation_count += 1
        if operation_count - 1 in indices:
            is_copying = True
            destination = directory.with_name(f"snapshot-{operation_count}")
            snapshots.append(shutil.copytree(directory, destination))
            is_copying = False

    with observe_file_operations(take_snapshot):
        yield snapshots


def restore_snapshot(snapshot, directory):
    shutil.rmtree(directory)
    snapshot.rename(directory)
