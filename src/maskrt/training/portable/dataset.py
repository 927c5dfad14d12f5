"""The training set: encoded samples as they are read, and tensors as they are trained on."""

import io
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

IMAGE_SIZE = 320  # every image is stretched to this square
MASK_SIZE = 112  # every mask is stretched from its tight box to this square
SHARD_IMAGE_COUNT = 512


class Source(IntEnum):
    COCO = 0  # published masks
    SALIENT = 1  # published masks
    BOX_PROMPT = 2  # model-labelled
    POINT_PROMPT = 3  # model-labelled
    POLYGON = 4  # generated
    VALIDATION = 5  # published COCO masks that are never trained on


class Sample(NamedTuple):
    image: bytes  # an encoded image file
    boxes: np.ndarray  # (N, 4) xyxy in 0..1
    class_indices: np.ndarray  # (N,) rows of the class embedding
    masks: list[bytes]  # a PNG file of each box's contents; empty until the boxes are labelled
    source: Source


class Objects(NamedTuple):
    image_indices: Tensor
    boxes: Tensor  # (N, 4) xyxy in 0..1, tight around the masks
    masks: Tensor  # (N, MASK_SIZE, MASK_SIZE) uint8 coverage
    class_indices: Tensor
    sources: Tensor


class Shard(NamedTuple):
    images: Tensor  # (M, 3, IMAGE_SIZE, IMAGE_SIZE) uint8
    objects: Objects

    def save(self, path: Path) -> None:
        safetensors.torch.save_file({"images": self.images, **self.objects._asdict()}, path)

    @classmethod
    def load(cls, path: Path, device: str) -> "Shard":
        tensors = safetensors.torch.load_file(path, device)
        return cls(tensors.pop("images"), Objects(**tensors))


def concatenate_objects(parts: Iterable[Objects]) -> Objects:
    return Objects(*map(torch.cat, zip(*parts, strict=True)))


def concatenate_shards(shards: Sequence[Shard]) -> Shard:
    offsets = np.cumsum([0, *(len(shard.images) for shard in shards[:-1])]).tolist()
    objects = (
        shard.objects._replace(image_indices=shard.objects.image_indices + offset)
        for shard, offset in zip(shards, offsets, strict=True)
    )
    return Shard(torch.cat([shard.images for shard in shards]), concatenate_objects(objects))


def split_samples(samples: Iterable[Sample]) -> Iterator[list[Sample]]:
    """Lists of up to SHARD_IMAGE_COUNT samples."""
    iterator = iter(samples)
    while chunk := list(islice(iterator, SHARD_IMAGE_COUNT)):
        yield chunk


def decode_shard(samples: Sequence[Sample]) -> Shard:
    """`objects.masks` is empty if the samples have only boxes."""
    images = _decode_files([sample.image for sample in samples], "RGB", IMAGE_SIZE)
    masks = _decode_files([mask for sample in samples for mask in sample.masks], "L", MASK_SIZE)
    object_counts = torch.tensor([len(sample.boxes) for sample in samples])
    objects = Objects(
        torch.repeat_interleave(object_counts),
        torch.tensor(np.concatenate([sample.boxes for sample in samples]), dtype=torch.float32),
        masks[:, 0],
        torch.tensor(np.concatenate([sample.class_indices for sample in samples])).long(),
        torch.tensor([int(sample.source) for sample in samples]).repeat_interleave(object_counts),
    )
    return Shard(images, objects)


def make_sample(
    image: bytes, masks: Sequence[np.ndarray], class_indices: Sequence[int], source: Source
) -> Sample:
    """A labelled sample, from non-empty (H, W) boolean masks."""
    mask_images = [Image.fromarray(mask.astype(bool)) for mask in masks]
    boxes = np.array([mask.getbbox() for mask in mask_images]) / (mask_images[0].size * 2)
    files = [encode_png(mask.crop(mask.getbbox())) for mask in mask_images]
    return Sample(image, boxes, np.array(class_indices), files, source)


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def _decode_files(files: Sequence[bytes], mode: str, size: int) -> Tensor:
    """(len(files), channels, size, size) uint8."""
    decoded = np.empty((len(files), len(mode), size, size), np.uint8)
    resampling = Image.Resampling.BICUBIC if mode == "RGB" else Image.Resampling.BILINEAR

    def decode_file(index: int) -> None:
        image = Image.open(io.BytesIO(files[index])).convert(mode).resize((size, size), resampling)
        decoded[index] = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(decode_file, range(len(files))))
    return torch.from_numpy(decoded)
