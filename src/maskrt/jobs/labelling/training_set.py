"""Makes the model-labelled training set that `fit` uses where there are no masks."""

import filecmp
import itertools
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import msgspec

from maskrt.core.errors import MaskrtError
from maskrt.core.files import make_partial_path, read_text
from maskrt.core.progress import show_progress
from maskrt.jobs.labelling.coco_output import write_coco
from maskrt.jobs.labelling.contact_sheet import write_contact_sheet
from maskrt.jobs.labelling.job import LabellingJob
from maskrt.jobs.labelling.labellers import Labeller
from maskrt.media.datasets.coco import parse_coco
from maskrt.media.datasets.document import Document, DocumentBuilder, ImageEntry, list_image_names
from maskrt.runtime.bundle import Bundle
from maskrt.runtime.model import Model
from maskrt.runtime.settings import Settings

# A low-confidence box still contains some object, whose mask is equally useful for training.
_PROMPT_SETTINGS = Settings(conf=0.1, max_instances=20)
_MIN_PREDICTED_IOU = 0.7


class _Scored(msgspec.Struct):
    predicted_iou: float = 1


def detect_boxes(bundle: Bundle, images: Path) -> Document:
    """Annotate `images` with the detector's boxes. Category ids are its class ids plus 1."""
    model = Model(bundle, "cpu", _PROMPT_SETTINGS)
    builder = DocumentBuilder(images, images)
    for name in show_progress(list(list_image_names(images)), "Detecting boxes", "images"):
        try:
            records = model(images / name).records()
        except MaskrtError as error:
            builder.skip_image(str(error))
            continue
        if image_info := builder.add_image(ImageEntry(name, None)):
            for record in records:
                left, top, right, bottom = record["box"]
                bbox = [left, top, round(right - left, 3), round(bottom - top, 3)]
                fields = {"category_id": record["class_id"] + 1, "bbox": bbox}
                builder.add_annotation(image_info, fields)
    document = builder.build(dict(enumerate(bundle.manifest.labels, start=1)))
    if not document.file.annotations:
        raise MaskrtError(
            f"no object was detected in {images}; check the detector on them with "
            "maskrt segment, or pass boxes with --annotations"
        )
    return document


def label_training_set(document: Document, labeller: Labeller, directory: Path) -> Document:
    """Save every mask in `directory`, and return the annotations whose masks are reliable.

    The result's `source` is the saved COCO file. Its contact sheet has the suffix .jpg.
    """
    directory.mkdir(parents=True, exist_ok=True)
    partial_path = make_partial_path(directory / "masks.json")
    with closing(LabellingJob(document, labeller, "rle", replace_masks=True)) as job:
        job.run()
        try:
            write_coco(job, partial_path)
            path = partial_path.replace(_choose_path(directory, partial_path))
        finally:
            partial_path.unlink(missing_ok=True)
        if job.least_certain:
            write_contact_sheet(job.least_certain, document, path.with_suffix(".jpg"))
        is_reliable = [
            msgspec.json.decode(record, type=_Scored).predicted_iou >= _MIN_PREDICTED_IOU
            for record in job.list_records()
        ]
    text = read_text(path)
    file = parse_coco(text, document.images, path)
    file.annotations = list(itertools.compress(file.annotations, is_reliable))
    if not file.annotations:
        raise MaskrtError(
            f"no mask in {path} has a predicted IoU of {_MIN_PREDICTED_IOU} or more; "
            "check them, and pass that file as --annotations"
        )
    return replace(document, source=path, text=text, file=file)


def _choose_path(directory: Path, new_file: Path) -> Path:
    """A file with other content is never overwritten, because it may hold corrections."""
    numbered_paths = (directory / f"masks-{number}.json" for number in itertools.count(2))
    return next(
        path
        for path in itertools.chain([directory / "masks.json"], numbered_paths)
        if (
            filecmp.cmp(path, new_file, shallow=False)
            if path.exists()
            else not path.with_suffix(".jpg").exists()
        )
    )
