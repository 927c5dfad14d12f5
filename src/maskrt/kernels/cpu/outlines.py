import numpy as np

from maskrt.core.masks import Masks, compute_word_offsets
from maskrt.kernels.batch import view_tables
from maskrt.kernels.cpu.batch import CpuBatch
from maskrt.kernels.cpu.crf import blur_separable
from maskrt.kernels.cpu.layout import set_offsets
from maskrt.kernels.shapes import paste_masks


def outline_labels(
    batch: CpuBatch,
    image_index: int,
    labels: np.ndarray,
    scores: np.ndarray,
    taps: np.ndarray,
    tables: np.ndarray,
    row_capacity: int,
) -> None:
    options = batch.options[image_index]
    order = np.argsort(-scores, kind="stable")[: min(row_capacity, options.max_instances)]
    selected = order[scores[order] > np.float32(options.conf)]
    height, width, _ = batch.frames[image_index][0].shape
    margins = _compute_margins(labels, selected, taps)
    extents = Masks.from_dense(margins > 0).windows + np.array([-1, -1, 1, 1])
    scale = np.array([width / labels.shape[1], height / labels.shape[0]] * 2)
    frame_boxes = np.tile(np.array([0, 0, width, height], np.float32), (len(selected), 1))
    masks = paste_masks(margins, frame_boxes, (height, width), extents * scale)

    table = view_tables(tables)[image_index]
    rows = table["rows"][: len(selected)]
    rows["window"] = masks.windows
    rows["score"] = scores[selected]
    rows["class_id"] = 0
    rows["source_index"] = selected
    set_offsets(table, compute_word_offsets(masks.windows) + len(batch.words))
    batch.words = np.concatenate([batch.words, masks.words])


def _compute_margins(labels: np.ndarray, selected: np.ndarray, taps: np.ndarray) -> np.ndarray:
    layers = [labels == label for label in selected]
    layers.append(~np.any(layers, axis=0) if layers else labels == labels)
    weights = np.stack([blur_separable(layer.astype(np.float32), taps) for layer in layers])
    best, second = np.zeros_like(weights[0]), np.zeros_like(weights[0])
    for weight in weights:
        best, second = np.maximum(best, weight), np.maximum(second, np.minimum(best, weight))
    return weights[:-1] - np.where(weights[:-1] == best, second, best)
