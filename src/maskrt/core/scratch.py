"""Temporary on-disk tables, so that memory use does not grow with a job's size."""

import sqlite3


def open_scratch_database(schema: str) -> sqlite3.Connection:
    """Open an anonymous database file, deleted when it is closed or the process exits."""
    connection = sqlite3.connect("", check_same_thread=False)
    connection.executescript(f"pragma journal_mode = off; pragma cache_size = -512; {schema}")
    return connection


def encode_blob(text: object) -> bytes:
    """Encode text as a blob, because SQLite's TEXT rejects file names that are not valid UTF-8."""
    return str(text).encode("utf-8", "surrogatepass")


def decode_blob(blob: bytes) -> str:
    return blob.decode("utf-8", "surrogatepass")
