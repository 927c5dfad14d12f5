"""Published files, read from MASKRT_WEIGHTS or downloaded once. Their SHA-256 is verified."""

import logging
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pooch

from maskrt.core.errors import MaskrtError
from maskrt.core.files import compute_sha256, get_cache_directory, read_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RemoteFile:
    url: str
    sha256: str
    equivalent_sha256s: tuple[str, ...] = ()  # of other accepted files, if found locally

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def fetch(self) -> Path:
        if path := _find_local_file(self.name):
            return _verify_sha256(path, self.url, self.sha256, *self.equivalent_sha256s)
        download_directory = get_cache_directory() / "downloads"
        if not (path := download_directory / self.name).exists():
            log.info("Downloading %s", self.url)
        elif (
            self.equivalent_sha256s and compute_sha256(read_bytes(path)) in self.equivalent_sha256s
        ):
            return path
        pooch.get_logger().setLevel(logging.WARNING)
        downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=30)
        try:
            return Path(
                pooch.retrieve(
                    self.url, self.sha256, self.name, download_directory, downloader=downloader
                )
            )
        except (OSError, ValueError) as error:
            cause = "SHA-256 mismatch" if isinstance(error, ValueError) else type(error).__name__
            raise MaskrtError(
                f"cannot download {self.url} ({cause}); download it manually and save it "
                f"as {self.name}, in {download_directory} or in the MASKRT_WEIGHTS directory"
            ) from error


@dataclass(frozen=True)
class HubFile:
    repository: str
    name: str
    sha256: str

    def fetch(self) -> Path:
        from huggingface_hub import hf_hub_download

        url = f"https://huggingface.co/{self.repository}/resolve/main/{self.name}"
        # Most repositories use the same file name, so each has its own subdirectory.
        path = _find_local_file(f"{self.repository}/{self.name}")
        if path is None:
            log.info("Fetching %s from Hugging Face", self.repository)
            try:
                path = Path(hf_hub_download(self.repository, self.name))
            except Exception as error:  # the hub's and its HTTP client's errors share no base class
                raise MaskrtError(
                    f"cannot download {url} ({type(error).__name__}); download it manually and "
                    f"save it as {self.repository}/{self.name} in the MASKRT_WEIGHTS directory"
                ) from error
        return _verify_sha256(path, url, self.sha256)


def _find_local_file(name: str) -> Path | None:
    directory = os.environ.get("MASKRT_WEIGHTS")
    return path if directory and (path := Path(directory).expanduser() / name).is_file() else None


def _verify_sha256(path: Path, url: str, *expected_sha256s: str) -> Path:
    variants = [data := read_bytes(path)]
    # Editors and git may change a text file's line endings, BOM and trailing whitespace.
    if path.suffix in (".cfg", ".names"):
        text = data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").rstrip()
        variants += [text + b"\n" * count for count in range(3)]
    if set(expected_sha256s).isdisjoint(map(compute_sha256, variants)):
        raise MaskrtError(
            f"{path} is not the published file (SHA-256 {compute_sha256(data)[:12]}, "
            f"expected {expected_sha256s[0][:12]}); download it again from {url}"
        )
    return path
