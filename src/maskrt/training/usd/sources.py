"""The images and masks that a head trains on, decoded to tensors in chunks."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import torch
from PIL import Image
from torch import Tensor

from maskrt.core.errors import MaskrtError
from maskrt.core.labels import normalize_class_name
from maskrt.core.threads import iterate_batches, map_in_order
from maskrt.export.presets.coco_labels import COCO_LABELS
from maskrt.media.datasets.coco import Dataset, import_mask_tools
from maskrt.training.objects import Scene
from maskrt.training.portable.dataset import Shard, Source

_MASK_SIZE = 96
_MAX_RESIDENT_BYTES = 1.5e9  # a data set up to this decoded size is decoded only once
_SHARD_ASPECT_RATIOS = (3 / 2, 4 / 3, 4 / 3, 3 / 4)  # shards do not store them; these are common


class Chunk(NamedTuple):
    images: Tensor  # (M, 3, S, S) uint8, stretched
    aspect_ratios: Tensor  # (M,) width over height before stretching
    image_indices: Tensor  # (N,) for each object
    boxes: Tensor  # (N, 4) xyxy in 0..1, tight around the masks
    class_ids: Tensor
    masks: Tensor  # (N, side, side) uint8 coverage of each box

    def to_device(self, device: str) -> "Chunk":
        return Chunk(*(values.to(device) for values in self))


class SceneReader:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self.errors: set[str] = set()  # one message for each unreadable image

    def read_image(self, scene: Scene) -> np.ndarray | None:
        try:
            return self._dataset.read(scene.image_info)
        except MaskrtError as error:
            self.errors.add(str(error))
            return None

    def read_chunk(self, scenes: Sequence[Scene], image_size: int) -> list[Chunk]:
        """Return one chunk, or none if no image is readable."""
        decode = partial(self._decode_scene, image_size=image_size)
        parts = [part for part in map_in_order(decode, scenes, torch.get_num_threads()) if part]
        parts = [
            part._replace(image_indices=part.image_indices + index)
            for index, part in enumerate(parts)
        ]
        return [Chunk(*map(torch.cat, zip(*parts, strict=True)))] if parts else []

    def _decode_scene(self, scene: Scene, image_size: int) -> Chunk | None:
        if (image := self.read_image(scene)) is None:
            return None
        height, width = image.shape[:2]
        resized = Image.fromarray(image).resize((image_size,) * 2, Image.Resampling.BICUBIC)
        masks = []
        for rle, (left, top, right, bottom) in zip(
            scene.masks, scene.boxes.astype(int), strict=True
        ):
            mask = Image.fromarray(import_mask_tools().decode(rle)[top:bottom, left:right] * 255)
            masks.append(np.asarray(mask.resize((_MASK_SIZE,) * 2, Image.Resampling.BILINEAR)))
        return Chunk(
            torch.from_numpy(np.array(resized)).permute(2, 0, 1)[None],
            torch.tensor([width / height]),
            torch.zeros(len(masks), dtype=torch.int64),
            torch.from_numpy(scene.boxes / ([width, height] * 2)).float(),
            torch.from_numpy(scene.class_ids).long(),
            torch.from_numpy(np.array(masks)),
        )


class ChunkSource:
    """An endless, shuffled stream of chunks of `scenes` and of the shards in `shard_directory`."""

    def __init__(
        self,
        reader: SceneReader,
        scenes: Sequence[Scene],
        image_size: int,
        chunk_size: int,
        labels: Sequence[str],
        shard_directory: Path | None,
    ) -> None:
        self._reader = reader
        self._loaders: list[Callable[[], list[Chunk]]] = [
            partial(reader.read_chunk, batch, image_size)
            for batch in iterate_batches(scenes, chunk_size)
        ]
        if len(scenes) * 3 * image_size**2 <= _MAX_RESIDENT_BYTES:
            self._loaders = [cache(loader) for loader in self._loaders]
        self.image_count = len(scenes)
        self.object_count = sum(len(scene.boxes) for scene in scenes)
        if shard_directory:
            self._add_shards(shard_directory, chunk_size, labels)

    def iterate_chunks(self, rng: np.random.Generator) -> Iterator[Chunk]:
        while True:
            loaders = [self._loaders[index] for index in rng.permutation(len(self._loaders))]
            chunks = itertools.chain.from_iterable(map_in_order(lambda load: load(), loaders, 1))
            if (first_chunk := next(chunks, None)) is None:
                raise MaskrtError(f"no image could be read: {min(self._reader.errors)}")
            yield first_chunk
            yield from chunks

    def _add_shards(self, directory: Path, chunk_size: int, labels: Sequence[str]) -> None:
        class_ids = {normalize_class_name(label): index for index, label in enumerate(labels)}
        # A shard's class index 0 is an unknown class, and COCO's classes follow.
        class_table = torch.tensor(
            [-1, *(class_ids.get(normalize_class_name(label), -1) for label in COCO_LABELS)]
        )
        loaders = []
        image_count = 0
        for path in sorted(directory.glob("*.safetensors")):
            try:
                with safetensors.safe_open(path, "pt") as file:
                    names = "sources", "class_indices", "image_indices"
                    sources, class_indices, image_indices = map(file.get_tensor, names)
            except (OSError, safetensors.SafetensorError) as error:
                raise MaskrtError(f"{path} is not a valid shard: {error}") from error
            is_used = (sources == Source.BOX_PROMPT) & (class_table[class_indices] >= 0)
            if is_used.any():
                loaders.append(partial(_read_shard, path, is_used, class_table, chunk_size))
                image_count += len(image_indices[is_used].unique())
                self.object_count += int(is_used.sum())
        if not loaders:
            raise MaskrtError(f"{directory} has no shard with masks of this model's classes")
        # The annotated images are repeated until they are about a fifth of the stream.
        repeat_count = max(round(image_count / 4 / self.image_count), 1)
        self._loaders = self._loaders * repeat_count + loaders
        self.image_count = self.image_count * repeat_count + image_count


def _read_shard(path: Path, is_used: Tensor, class_table: Tensor, chunk_size: int) -> list[Chunk]:
    images, objects = Shard.load(path, "cpu")
    chunks = []
    for start in range(0, len(images), chunk_size):
        indices = objects.image_indices - start
        rows = (is_used & (indices >= 0) & (indices < chunk_size)).nonzero()[:, 0]
        if len(rows):
            chunk_images = images[start : start + chunk_size]
            chunks.append(
                Chunk(
                    chunk_images,
                    torch.tensor(np.resize(_SHARD_ASPECT_RATIOS, len(chunk_images))).float(),
                    indices[rows],
                    objects.boxes[rows],
                    class_table[objects.class_indices[rows]],
                    objects.masks[rows],
                )
            )
    return chunks
