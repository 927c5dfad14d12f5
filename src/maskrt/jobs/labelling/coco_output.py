"""Writes a labelled dataset as a COCO file."""

import filecmp
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Raw

from maskrt.core.errors import MaskrtError
from maskrt.core.files import require_creatable, write_atomically
from maskrt.jobs.labelling.job import LabellingJob
from maskrt.media.datasets.coco import Id
from maskrt.media.datasets.document import CONTACT_SHEET_NAME, Document

_MARKER_KEY = "model_labelled"  # the file's first key


class CocoOutput:
    def __init__(self, path: Path, document: Document, overwrite: bool) -> None:
        """Raise if `path` cannot be written, before any image is labelled."""
        self.path = path
        self.contact_sheet_path = path.with_name(f"{path.stem}.{CONTACT_SHEET_NAME}")
        self._overwrite = overwrite
        if path.exists() and path.samefile(document.source):
            raise MaskrtError(f"{path} is the input; pass another path as --output")
        if path.exists() and not is_labelled_file(path):
            raise MaskrtError(
                f"{path} exists and was not written by maskrt label; pass another path"
            )
        require_creatable(path)

    def write(self, job: LabellingJob) -> None:
        with write_atomically(self.path) as partial_path:
            write_coco(job, partial_path)
            if not self._overwrite:
                require_same_content(self.path, partial_path)


def is_labelled_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'"{_MARKER_KEY}"'.encode() in file.read(64)


def require_same_content(path: Path, new_content: Path | bytes) -> None:
    """An existing file that differs may hold corrections."""
    if path.exists() and not (
        path.read_bytes() == new_content
        if isinstance(new_content, bytes)
        else filecmp.cmp(path, new_content)
    ):
        raise MaskrtError(
            f"{path} exists and differs from the new output; pass --overwrite to replace it, or "
            "another --output (the masks are cached)"
        )


def write_coco(job: LabellingJob, path: Path, file_names: Mapping[Id, str] | None = None) -> None:
    """Write the document with the job's annotations. `file_names` replace those of its images."""
    fields = msgspec.json.decode(job.document.text, type=dict[str, Raw])
    del fields["annotations"]
    fields.pop(_MARKER_KEY, None)
    marker = {
        "description": "Annotations with `model_labelled` have masks that a model predicted "
        "from their boxes.",
        "model": job.labeller.name,
    }
    header = {_MARKER_KEY: marker, "info": {}, **fields}  # pycocotools' loadRes needs `info`
    if file_names:
        images = msgspec.json.decode(fields["images"], type=list[dict[str, Raw]])
        header["images"] = [
            image | {"file_name": file_names[image_info.id]}
            for image, image_info in zip(images, job.document.file.images, strict=True)
        ]
    with path.open("wb") as file:
        file.write(msgspec.json.encode(header)[:-1] + b',"annotations":[')
        for index, record in enumerate(job.list_records()):
            file.write((b",\n" if index else b"\n") + record)
        file.write(b"\n]}\n")
