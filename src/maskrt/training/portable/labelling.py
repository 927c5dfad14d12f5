"""Model-labelled masks: SAM 2.1, prompted with annotated boxes and with random points.

Unlike `maskrt label`, this keeps whole batches on the device and stores soft masks.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from maskrt.export.graph.layers import MEAN, STD
from maskrt.training.portable.dataset import (
    IMAGE_SIZE,
    MASK_SIZE,
    Objects,
    Shard,
    Source,
    concatenate_objects,
)
from maskrt.training.portable.sampling import compute_coordinates, get_sides, sample_maps

SAM_MODEL = "facebook/sam2.1-hiera-small"
_POINTS_PER_IMAGE = 2
_SEARCH_CONTEXT = 1.12  # a mask is clipped to its prompt's box, scaled by this
_MIN_SIDE = 4 / IMAGE_SIZE


class SamLabeller:
    def __init__(self, model_name: str, device: str, batch_size: int) -> None:
        import transformers

        self._device, self._batch_size = device, batch_size
        model = transformers.Sam2Model.from_pretrained(model_name, dtype=torch.float32)
        self._model = model.to(device).eval().requires_grad_(False)
        self._input_size = model.config.prompt_encoder_config.image_size
        # The prompt encoder stays in FP32: in BF16, coordinates would be several pixels off.
        self._dtype = torch.bfloat16 if device == "cuda" else torch.float32
        model.vision_encoder.to(self._dtype)
        model.mask_decoder.to(self._dtype)
        self._positions = model.get_image_wide_positional_embeddings().to(self._dtype)
        self._mean, self._std = (
            255 * torch.tensor(values, device=device).reshape(3, 1, 1) for values in (MEAN, STD)
        )

    @torch.inference_mode()
    def label_shard(self, shard: Shard) -> Shard:
        """Replaces the objects, which have only boxes, with those that got a reliable mask."""
        images = shard.images.to(self._device)
        _, boxes, _, class_indices, _ = shard.objects
        image_indices, parts = shard.objects.image_indices, list[Objects]()
        for start in range(0, len(images), self._batch_size):
            embeddings = self._embed_images(images[start : start + self._batch_size])
            rows = (image_indices >= start) & (image_indices < start + self._batch_size)
            prompts = image_indices[rows] - start, boxes[rows], class_indices[rows]
            for objects in (
                self._label_boxes(embeddings, *(values.to(self._device) for values in prompts)),
                self._label_points(embeddings),
            ):
                parts.append(objects._replace(image_indices=objects.image_indices + start))
        return Shard(
            shard.images, Objects(*(values.cpu() for values in concatenate_objects(parts)))
        )

    def _embed_images(self, images: Tensor) -> list[Tensor]:
        resized = functional.interpolate(images.float(), self._input_size, mode="bilinear")
        embeddings = self._model.get_image_embeddings(
            ((resized - self._mean) / self._std).to(self._dtype)
        )
        return [embedding.to(self._dtype) for embedding in embeddings]

    def _label_boxes(
        self, embeddings: list[Tensor], image_indices: Tensor, boxes: Tensor, class_indices: Tensor
    ) -> Objects:
        prompts, _ = self._model.get_prompt_embeddings(input_boxes=boxes[None] * self._input_size)
        logits, scores = self._decode_masks(embeddings, image_indices, prompts[0], False)
        tight_boxes, masks = _crop_masks(logits, boxes)
        intersection = torch.cat(
            [tight_boxes.maximum(boxes)[:, :2], tight_boxes.minimum(boxes)[:, 2:]], dim=1
        )
        overlap = get_sides(intersection).clamp(min=0).prod(1)
        box_iou = overlap / (get_sides(tight_boxes).prod(1) + get_sides(boxes).prod(1) - overlap)
        sources = torch.full_like(image_indices, Source.BOX_PROMPT)
        objects = Objects(image_indices, tight_boxes, masks, class_indices, sources)
        return _select_objects(objects, (scores > 0.6) & (box_iou > 0.65))

    def _label_points(self, embeddings: list[Tensor]) -> Objects:
        """Objects and parts of any class, so that the head generalizes beyond COCO's."""
        image_indices = torch.arange(len(embeddings[0]), device=self._device)
        image_indices = image_indices.repeat_interleave(_POINTS_PER_IMAGE)
        points = torch.rand(1, len(image_indices), 1, 2, device=self._device) * self._input_size
        prompts, _ = self._model.get_prompt_embeddings(
            points, torch.ones_like(points[..., 0]).int()
        )
        logits, scores = self._decode_masks(embeddings, image_indices, prompts[0], True)
        boxes, masks = _crop_masks(logits, _find_tight_boxes(logits[:, 0] > 0))
        stability = (logits > 1).sum((1, 2, 3)) / (logits > -1).sum((1, 2, 3)).clamp(min=1)
        # Sky, walls and floors touch several edges of the image.
        edge_count = (boxes[:, :2] < 0.01).sum(1) + (boxes[:, 2:] > 0.99).sum(1)
        sources = torch.full_like(image_indices, Source.POINT_PROMPT)
        objects = Objects(image_indices, boxes, masks, torch.zeros_like(sources), sources)
        return _select_objects(objects, (scores > 0.8) & (stability > 0.85) & (edge_count < 2))

    def _decode_masks(
        self, embeddings: list[Tensor], image_indices: Tensor, prompts: Tensor, multimask: bool
    ) -> tuple[Tensor, Tensor]:
        """The (N, 1, H, W) logits and (N,) predicted IoU of each prompt's best mask."""
        logits, scores = [], []
        for rows in self._split_rows(len(prompts)):
            *fine_features, features = (embedding[image_indices[rows]] for embedding in embeddings)
            no_mask = self._model.prompt_encoder.no_mask_embed.weight.to(self._dtype)
            candidates, candidate_scores, _, _ = self._model.mask_decoder(
                image_embeddings=features,
                image_positional_embeddings=self._positions.expand(len(rows), -1, -1, -1),
                sparse_prompt_embeddings=prompts[rows, None].to(self._dtype),
                dense_prompt_embeddings=no_mask[:, :, None, None],
                multimask_output=multimask,
                high_resolution_features=fine_features,
            )
            best_scores, best_indices = candidate_scores[:, 0].max(1)
            logits.append(candidates[:, 0].take_along_dim(best_indices[:, None, None, None], 1))
            scores.append(best_scores)
        return torch.cat(logits)[: len(prompts)].float(), torch.cat(scores)[: len(prompts)].float()

    def _split_rows(self, row_count: int) -> Iterator[Tensor]:
        """Equal chunks of row indices, the last padded: cuDNN plans each new shape again."""
        chunk_size = self._batch_size * _POINTS_PER_IMAGE
        for start in range(0, row_count, chunk_size):
            yield torch.arange(start, start + chunk_size, device=self._device) % row_count


def _crop_masks(logits: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The tight box of each mask near `boxes`, and the mask's uint8 coverage of that box."""
    margins = get_sides(boxes) * (_SEARCH_CONTEXT - 1) / 2
    regions = (boxes + torch.cat([-margins, margins], dim=1)).clamp(0, 1)
    search = sample_maps(logits, *compute_coordinates(regions, 2 * MASK_SIZE), "border")
    relative_boxes = _find_tight_boxes(search[:, 0] > 0)
    tight_boxes = regions[:, :2].repeat(1, 2) + relative_boxes * get_sides(regions).repeat(1, 2)
    cropped = sample_maps(logits, *compute_coordinates(tight_boxes, MASK_SIZE), "border")
    return tight_boxes, ((2 * cropped[:, 0]).sigmoid() * 255).round().byte()


def _find_tight_boxes(masks: Tensor) -> Tensor:
    """(N, 4) boxes in 0..1 for (N, S, S) boolean `masks`. An empty mask gets the whole square."""
    occupied = torch.stack([masks.any(1), masks.any(2)], dim=1).byte()
    size = masks.shape[1]
    return torch.cat([occupied.argmax(2), size - occupied.flip(2).argmax(2)], dim=1) / size


def _select_objects(objects: Objects, is_reliable: Tensor) -> Objects:
    is_visible = (get_sides(objects.boxes).amin(1) >= _MIN_SIDE) & (
        objects.masks.float().mean((1, 2)) > 0.05 * 255
    )
    rows = (is_reliable & is_visible).nonzero()[:, 0]
    return Objects(*(values[rows] for values in objects))
