"""Predicts a mask for each box prompt with the Segment Anything Model (SAM)."""

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch.nn import functional

from maskrt.core.errors import MaskrtError
from maskrt.core.geometry import compute_pixel_windows
from maskrt.core.masks import Masks
from maskrt.export.graph.layers import MEAN, STD
from maskrt.runtime.box_masks import BoxPrompts, ScoredMasks
from maskrt.training.training_loop import has_bfloat16

log = logging.getLogger(__name__)

_PROMPT_BATCH_SIZE = 8  # bounds memory use
# How far a mask may extend beyond its box, as a fraction of the box's sides.
_BOX_MARGIN = 0.1
_MIN_REGION_FRACTION = 0.02  # islands and holes below this fraction of the mask's area are removed


class SamLabeller:
    """Tiles `tiles_per_side` × `tiles_per_side` images on a canvas to amortize the encoder."""

    worker_count = 1  # PyTorch has its own threads

    def __init__(self, name: str, tiles_per_side: int = 1) -> None:
        self.name = Path(name).name
        self.batch_size = tiles_per_side**2
        files = sorted(Path(name).iterdir()) if Path(name).is_dir() else []
        file_stats = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        self.fingerprint = ascii((name, file_stats, tiles_per_side))
        self._source = name
        self._tiles_per_side = tiles_per_side
        self._device = "cuda" if torch.cuda.is_available() else "cpu"

    @cached_property
    def _model(self) -> Any:
        """Loaded on first use, which a fully cached dataset never reaches."""
        import transformers

        log.info("Loading %s", self._source)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            model, loading_info = transformers.AutoModelForMaskGeneration.from_pretrained(
                self._source, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            raise MaskrtError(
                f"cannot load {self._source} as a SAM: {str(error).splitlines()[0]} "
                "Pass a Hugging Face model name or the directory of a saved model"
            ) from error
        if missing_keys := loading_info["missing_keys"]:  # they would stay randomly initialized
            raise MaskrtError(
                f"{self._source} has no weights for {min(missing_keys)}; pass another --sam"
            )
        return model.to(self._device).eval()

    @property
    def _canvas_size(self) -> int:
        return self._model.config.prompt_encoder_config.image_size

    @torch.inference_mode()
    def __call__(self, batch: Sequence[BoxPrompts]) -> list[ScoredMasks]:
        tile_size = self._canvas_size // self._tiles_per_side
        canvas = np.zeros((self._canvas_size, self._canvas_size, 3), np.float32)
        # SAM 2 was trained on stretched images, and SAM 1 on padded ones.
        is_stretched = self._model.config.model_type.startswith("sam2")
        placements = []
        for index, (image, _, _) in enumerate(batch):
            size = np.array(image.shape[1::-1])
            scale = tile_size / (size if is_stretched else size.max())
            width, height = (size * scale).round().clip(1).astype(int).tolist()
            top, left = (tile_size * step for step in divmod(index, self._tiles_per_side))
            resized = Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR)
            canvas[top : top + height, left : left + width] = (np.array(resized) / 255 - MEAN) / STD
            placements.append(np.array([left, top, width, height]))
        embeddings = self._embed_canvas(
            torch.from_numpy(canvas).permute(2, 0, 1)[None].to(self._device)
        )
        return [
            self._predict_masks(embeddings, image.shape[:2], boxes, placement)
            for (image, boxes, _), placement in zip(batch, placements, strict=True)
        ]

    def _embed_canvas(self, pixels: torch.Tensor) -> dict[str, Any]:
        # Autocast only the encoder: bfloat16 would shift prompt coordinates by several pixels.
        with torch.autocast("cpu", enabled=has_bfloat16()):
            embeddings = self._model.get_image_embeddings(pixels)
        embeddings = _cast_to_float32(embeddings)
        if self._model.config.model_type == "sam_hq":
            return {"image_embeddings": embeddings[0], "intermediate_embeddings": embeddings[1]}
        return {"image_embeddings": embeddings}

    def _predict_masks(
        self,
        embeddings: dict[str, Any],
        size: tuple[int, int],
        boxes: np.ndarray,
        placement: np.ndarray,
    ) -> ScoredMasks:
        scale = placement[2:] / size[::-1]
        prompts = torch.tensor(boxes * np.tile(scale, 2) + np.tile(placement[:2], 2)).float()
        margins = np.tile(boxes[:, 2:] - boxes[:, :2], 2) * _BOX_MARGIN * [-1, -1, 1, 1]
        windows = compute_pixel_windows(boxes + margins, size)
        words = []
        predicted_ious = []
        for start in range(0, len(boxes), _PROMPT_BATCH_SIZE):
            rows = slice(start, start + _PROMPT_BATCH_SIZE)
            outputs = self._model(
                **embeddings,
                input_boxes=prompts[None, rows].to(self._device),
                multimask_output=False,
            )
            predicted_ious += outputs.iou_scores[0, :, 0].tolist()
            for logits, window in zip(outputs.pred_masks[0].cpu(), windows[rows], strict=True):
                left, top, right, bottom = window.tolist()
                pixels = np.stack(np.meshgrid(range(left, right), range(top, bottom)), axis=-1)
                grid = ((pixels + 0.5) * scale + placement[:2]) * (2 / self._canvas_size) - 1
                window_logits = functional.grid_sample(
                    logits[None], torch.tensor(grid[None]).float(), align_corners=False
                )
                crop = _remove_small_regions(window_logits[0, 0].numpy() > 0)
                words.append(Masks.from_crops(size, window, [crop]).words)
        masks = Masks(size, windows, np.concatenate(words))
        return ScoredMasks(masks, np.clip(predicted_ious, 0, 1))


def _cast_to_float32(value: Any) -> Any:
    """Cast a tensor, or the tensors in nested lists and tuples, to float32."""
    if isinstance(value, list | tuple):
        return [_cast_to_float32(item) for item in value]
    return None if value is None else value.float()


def _remove_small_regions(mask: np.ndarray) -> np.ndarray:
    min_area = _MIN_REGION_FRACTION * mask.sum()
    for value in (True, False):
        regions, _ = ndimage.label(mask == value)
        is_small = np.bincount(regions.ravel()) < min_area
        is_small[0] = False
        mask = mask ^ is_small[regions]
    return mask
