"""Detector output layouts: what each one accepts, and the ONNX nodes that decode it."""

import itertools
from collections.abc import Collection
from typing import Literal, NamedTuple

import numpy as np
import onnx

from maskrt.export.graph.builder import Builder
from maskrt.export.importers import input_format as formats
from maskrt.export.importers.decoding_nodes import (
    ModelOutput,
    add_cell_grid,
    add_column_slice,
    add_corners,
    add_cxcywh_decoding,
    add_one_hot_scores,
    add_transpose,
    add_xyxy_conversion,
)
from maskrt.export.importers.input_format import Size

_FCOS_STRIDES = 8, 16, 32, 64, 128
_YOLOX_STRIDES = (8, 16, 32), (8, 16, 32, 64)
_MAX_DETECTION_COUNT = 1000  # an output with more rows, and no TopK, holds dense candidates
_CONFIDENT_SCORE = 0.25
SOFTMAX_CONF = 0.85  # a softmax over the classes gives high scores to false objects too


class Network(NamedTuple):
    """What a layout may know about a model beside its outputs."""

    size: Size
    operators: Collection[str] = ()
    has_focus_layer: bool = False  # its first convolution reads four slices of the image


class Layout:
    """`fits` checks the layout's requirements; `is_typical` breaks ties between layouts.

    Both get an (A, F) array for each role, without a segmenter's coefficients.
    """

    roles: tuple[str, ...] = ("predictions",)
    input_format = formats.ULTRALYTICS
    has_known_scaling = True  # false if `mean` and `std` vary between models
    has_pixel_boxes = True  # false if decoding depends on the input size
    is_inferred = True  # false if shapes and values cannot tell it from another layout
    has_unused_classes = False  # true if it has more scores than class names
    may_be_transposed = False
    mask_output: Literal["prototypes", "mask_logits"] | None = "prototypes"  # of its segmenters
    nms = True
    conf: float | None = None

    def fits(self, network: Network, *outputs: ModelOutput) -> bool:
        raise NotImplementedError

    def is_typical(self, network: Network, *outputs: ModelOutput) -> bool:
        return True

    def count_classes(self, *outputs: ModelOutput) -> int | None:
        """Return None if the shapes do not determine the class count."""
        return None

    def get_class_ids(self, *outputs: ModelOutput) -> np.ndarray | None:
        """Return None if the outputs hold a score for every class."""
        return None

    def decode(
        self, op: Builder, size: Size, class_count: int, *outputs: ModelOutput
    ) -> tuple[str, str]:
        """Return (B, A, 4) corners in input pixels, and (B, C, A) scores."""
        raise NotImplementedError


class Yolov5(Layout):
    """(A, 5 + C): centre and size in pixels, objectness, class scores."""

    def fits(self, network: Network, *outputs: ModelOutput) -> bool:
        rows = outputs[0].values
        return (
            rows.shape[1] > 5
            and self.has_valid_boxes(network.size, rows)
            and is_in_unit_range(rows[:, 4:])
        )

    def is_typical(self, network: Network, *outputs: ModelOutput) -> bool:
        rows = outputs[0].values
        if (rows[:, 4] == 1).all():  # YOLOv6 has one anchor per cell, and no real objectness
            return True
        return len(rows) / 3 in _compute_cell_counts(network.size)  # three anchors per cell

    def count_classes(self, *outputs: ModelOutput) -> int:
        return outputs[0].values.shape[1] - 5

    def decode(
        self, op: Builder, size: Size, class_count: int, *outputs: ModelOutput
    ) -> tuple[str, str]:
        (rows,) = outputs
        objectness = add_column_slice(op, rows, 4, 5, transposed=True)
        class_scores = add_column_slice(op, rows, 5, 5 + class_count, transposed=True)
        return self.decode_boxes(op, size, rows), op("Mul", class_scores, objectness)

    def has_valid_boxes(self, size: Size, rows: np.ndarray) -> bool:
        return _is_cxcywh_in_pixels(rows, size)

    def decode_boxes(self, op: Builder, size: Size, rows: ModelOutput) -> str:
        return add_cxcywh_decoding(op, rows)


class Yolox(Yolov5):
    """As YOLOv5, with the centre's offset from its cell and the size's logarithm, in strides."""

    input_format = formats.YOLOX
    mask_output = None

    def is_typical(self, network: Network, *outputs: ModelOutput) -> bool:
        return True

    def has_valid_boxes(self, size: Size, rows: np.ndarray) -> bool:
        return (
            bool(self._find_strides(size, len(rows)))
            and np.median(np.abs(rows[:, :2]), axis=0).max() < 3
            and not is_in_unit_range(rows[:, :4])
        )

    def decode_boxes(self, op: Builder, size: Size, rows: ModelOutput) -> str:
        positions, strides = add_cell_grid(op, size, self._find_strides(size, len(rows.values)))
        offsets, log_sides = (
            add_column_slice(op, rows, start, start + 2, transposed=True) for start in (0, 2)
        )
        centre = op("Add", op("Mul", offsets, strides), positions)
        sides = op("Mul", op("Exp", log_sides), strides)
        return add_transpose(op, add_corners(op, centre, sides, axis=1))

    def _find_strides(self, size: Size, cell_count: int) -> tuple[int, ...]:
        for strides in _YOLOX_STRIDES:
            if cell_count == sum((size[0] // stride) * (size[1] // stride) for stride in strides):
                return strides
        return ()


class DecodedYolox(Yolov5):
    """YOLOX exported with `--decode_in_inference`: as YOLOv5, with one anchor per cell."""

    input_format = formats.YOLOX
    mask_output = None

    def fits(self, network: Network, *outputs: ModelOutput) -> bool:
        has_one_anchor = len(outputs[0].values) in _compute_cell_counts(network.size)
        return has_one_anchor and super().fits(network, *outputs)

    def is_typical(self, network: Network, *outputs: ModelOutput) -> bool:
        return network.has_focus_layer and "Exp" in network.operators


class Yolov8(Layout):
    """(4 + C, A), or that transposed: centre and size in pixels, class scores."""

    may_be_transposed = True

    def fits(self, network: Network, *outputs: ModelOutput) -> bool:
        rows = outputs[0].values
        return (
            rows.shape[1] > 4
            and self.has_valid_boxes(network.size, rows)
            and is_in_unit_range(rows[:, 4:])
        )

    def is_typical(self, network: Network, *outputs: ModelOutput) -> bool:
        # (A, 4 + C) is ambiguous with single-anchor detectors that have objectness.
        return outputs[0].is_transposed

    def count_classes(self, *outputs: ModelOutput) -> int:
        return outputs[0].values.shape[1] - 4

    def decode(
        self, op: Builder, size: Size, class_count: int, *outputs: ModelOutput
    ) -> tuple[str, str]:
        scores = add_column_slice(op, outputs[0], 4, 4 + class_count, transposed=True)
        return self.decode_boxes(op, outputs[0]), scores

    def has_valid_boxes(self, size: Size, rows: np.ndarray) -> bool:
        return _is_cxcywh_in_pixels(rows, size)

    def decode_boxes(self, op: Builder, rows: ModelOutput) -> str:
        return add_cxcywh_decoding(op, rows)


class Yolov8Xyxy(Yolov8):
    """As YOLOv8, with corners: the input of the NMS in Ultralytics' exports with `nms=True`."""

    def has_valid_boxes(self, size: Size, rows: np.ndarray) -> bool:
        return len(rows) in _compute_cell_counts(size) and _is_xyxy_in_pixels(rows)

    def decode_boxes(self, op: Builder, rows: ModelOutput) -> str:
        return add_column_slice(op, rows, 0, 4)


class Yolo26Candidates(Yolov8Xyxy):
    """The candidates from which YOLO26 selects its top K. Each object has only one."""

    is_inferred = False
    nms = False


class Yolo26(Layout):
    """(K, 6): corners in pixels, score, class."""

    nms = False

    def fits(self, network: Network, *outputs: ModelOutput) -> bool:
        rows = outputs[0].values
        return (
            rows.shape[1] == 6
            and is_in_unit_range(rows[:, 4])
            and _are_class_ids(rows[:, 5])
            and self.has_valid_boxes(network, rows)
        )

    def is_typical(self, network: Network, *outputs: ModelOutput) -> bool:
        return self.nms == _is_dense(network, len(outputs[0].values))

    def get_class_ids(self, *outputs: ModelOutput) -> np.ndarray:
        return outputs[0].values[:, 5]

    def decode(
        self, op: Builder, size: Size, class_count: int, *outputs: ModelOutput
    ) -> tuple[str, str]:
        (rows,) = outputs
        scores, class_ids = (
            add_column_slice(op, rows, column, column + 1, transposed=True) for column in (4, 5)
        )
        boxes = self.decode_boxes(op, size, add_column_slice(op, rows, 0, 4))
        return boxes, add_one_hot_scores(op, scores, class_ids, class_count)

    def has_valid_boxes(self, network: Network, rows: np.ndarray) -> bool:
        if _is_dense(network, len(rows)):
            return _is_xyxy_in_pixels(rows)
        return _are_detections_in_pixels(rows[:, :4], rows[:, 4])

    def decode_boxes(self, op: Builder, size: Size, boxes: str) -> str:
        return boxes


class Dense(Yolo26):
    """As YOLO26, with a row for every cell, so that an object has several."""

    nms = True


class RtDetr(Yolo26):
    """Ultralytics' RT-DETR: as YOLO26, with centre and size normalized to the input size."""

    input_format = formats.UNIT_RANGE
    has_pixel_boxes = False
    mask_output = None

    def is_typical(self, network: Network, *outputs: ModelOutput) -> bool:
        return True

    def has_valid_boxes(self, network: Network, rows: np.ndarray) -> bool:
        return _is_normalized_cxcywh(rows[:, :4])

    def decode_boxes(self, op: Builder, size: Size, boxes: str) -> str:
        return add_xyxy_conversion(op, boxes, size)


class DFine(Layout):
    """(K, 4) corners in pixels, (K,) scores, (K,) classes: official RT-DETR and D-FINE exports."""

    roles = ("boxes", "scores", "classes")
    input_format = formats.UNIT_RANGE
    has_pixel_boxes = False  # they are scaled by the constant `orig_target_sizes`
    mask_output = None
    nms = False

    def fits(self, network: Network, *outputs: ModelOutput) -> bool:
        boxes, scores, class_ids = (output.values for output in outputs)
        return (
            (boxes.shape[1], scores.shape[1], class_ids.shape[1]) == (4, 1, 1)
            and scores.dtype.kind == "f"
            and is_in_unit_range(scores)
            and _are_class_ids(class_ids)
            and _are_detections_in_pixels(boxes, scores[:, 0])
        )

    def get_class_ids(self, *outputs: ModelOutput) -> np.ndarray:
        return outputs[2].values

    def decode(
        self, op: Builder, size: Size, class_count: int, *outputs: ModelOutput
    ) -> tuple[str, str]:
        scores, class_ids = (
            op("Reshape", op("Cast", output.name, to=onnx.TensorProto.FLOAT), [0, 1, -1])
            for output in outputs[1:]
        )
        boxes = add_column_slice(op, outputs[0], 0, 4)
        return boxes, add_one_hot_scores(op, scores, class_ids, class_count)


class Detr(Layout):
    """(Q, 4) normalized centres and sizes; (Q, C + 1) logits, the last for the background."""

    roles: tuple[str, ...] = ("boxes", "scores")
    input_format = formats.IMAGENET
    has_pixel_boxes = False
    mask_output = "mask_logits"
    nms = False
    conf: float | None = SOFTMAX_CONF

    def fits(self, network: Network, *outputs: ModelOutput) -> bool:
        boxes, logits = (output.values for output in outputs)
        return boxes.shape[1] == 4 and _is_normalized_cxcywh(boxes) and not is_in_unit_range(logits)

    def is_typical(self, network: Network, *outputs: ModelOutput) -> bool:
        logits = outputs[1].values  # most queries predict the background
        return (
            not _has_rfdetr_names(outputs)
            and logits.shape[1] > 1
            and (logits[:, -1] > logits[:, :-1].max(1).clip(0)).mean() > 0.5
        )

    def count_classes(self, *outputs: ModelOutput) -> int:
        return outputs[1].values.shape[1] - 1

    def decode(
        self, op: Builder, size: Size, class_count: int, *outputs: ModelOutput
    ) -> tuple[str, str]:
        boxes = add_xyxy_conversion(op, add_column_slice(op, outputs[0], 0, 4), size)
        return boxes, self.decode_scores(op, outputs[1], class_count)

    def decode_scores(self, op: Builder, logits: ModelOutput, class_count: int) -> str:
        scores = op("Softmax", add_column_slice(op, logits, 0, class_count + 1), axis=2)
        return add_transpose(op, op("Slice", scores, [0], [class_count], [2]))


class DetrSigmoid(Detr):
    """As DETR, with (Q, C) independent logits: RT-DETR and Deformable DETR in Transformers."""

    input_format = formats.UNIT_RANGE
    has_known_scaling = False
    conf = None

    def is_typical(self, network: Network, *outputs: ModelOutput) -> bool:
        return not _has_rfdetr_names(outputs) and (outputs[1].values.max(1) < 0).mean() > 0.5

    def count_classes(self, *outputs: ModelOutput) -> int:
        return outputs[1].values.shape[1]

    def decode_scores(self, op: Builder, logits: ModelOutput, class_count: int) -> str:
        return op("Sigmoid", add_column_slice(op, logits, 0, class_count, transposed=True))


class RfDetr(DetrSigmoid):
    """RF-DETR's own exporter, which names the boxes `dets` and the logits `labels`."""

    input_format = formats.IMAGENET
    has_known_scaling = True
    has_unused_classes = True

    def fits(self, network: Network, *outputs: ModelOutput) -> bool:
        return _has_rfdetr_names(outputs) and super().fits(network, *outputs)

    def is_typical(self, network: Network, *outputs: ModelOutput) -> bool:
        return True


class Fcos(Layout):
    """torchvision's head: (A, 4) distances to the sides in strides, (A, C) and (A, 1) logits."""

    roles = ("boxes", "scores", "centreness")
    input_format = formats.IMAGENET
    has_pixel_boxes = False
    mask_output = None

    def fits(self, network: Network, *outputs: ModelOutput) -> bool:
        distances, _, centreness = (output.values for output in outputs)
        shapes = distances.shape, centreness.shape[1]
        return shapes == ((len(self._compute_points(network.size)), 4), 1) and distances.min() >= 0

    def count_classes(self, *outputs: ModelOutput) -> int:
        return outputs[1].values.shape[1]

    def decode(
        self, op: Builder, size: Size, class_count: int, *outputs: ModelOutput
    ) -> tuple[str, str]:
        distances, logits, centreness = (
            add_column_slice(op, output, 0, output.values.shape[1]) for output in outputs
        )
        points = self._compute_points(size)
        boxes = op(
            "Add", op("Mul", distances, points[:, 2:] * [-1, -1, 1, 1]), points[:, [0, 1, 0, 1]]
        )
        scores = op("Sqrt", op("Mul", op("Sigmoid", logits), op("Sigmoid", centreness)))
        return boxes, add_transpose(op, scores)

    def _compute_points(self, size: Size) -> np.ndarray:
        """Return each cell's x, y and stride. torchvision rounds cell spacing down to pixels."""
        levels = []
        for stride in _FCOS_STRIDES:
            grid = [-(-side // stride) for side in size]
            y, x = np.indices(grid).reshape(2, -1) * (np.array(size) // grid)[:, None]
            levels.append(np.stack([x, y, np.full_like(x, stride)], axis=1))
        return np.concatenate(levels).astype(np.float32)


class Xyxy(Layout):
    """(A, 4) corners in pixels and (A, C) scores."""

    roles = ("boxes", "scores")
    input_format = formats.UNIT_RANGE
    has_known_scaling = False
    mask_output = None

    def fits(self, network: Network, *outputs: ModelOutput) -> bool:
        boxes, scores = (output.values for output in outputs)
        return boxes.shape[1] == 4 and _is_xyxy_in_pixels(boxes) and is_in_unit_range(scores)

    def count_classes(self, *outputs: ModelOutput) -> int:
        return outputs[1].values.shape[1]

    def decode(
        self, op: Builder, size: Size, class_count: int, *outputs: ModelOutput
    ) -> tuple[str, str]:
        scores = add_column_slice(op, outputs[1], 0, class_count, transposed=True)
        return add_column_slice(op, outputs[0], 0, 4), scores


LAYOUTS: dict[str, Layout] = {
    "yolov5": Yolov5(),
    "yolov8": Yolov8(),
    "yolov8-xyxy": Yolov8Xyxy(),
    "yolo26": Yolo26(),
    "yolo26-candidates": Yolo26Candidates(),
    "dense": Dense(),
    "yolox": Yolox(),
    "yolox-decoded": DecodedYolox(),
    "rtdetr": RtDetr(),
    "dfine": DFine(),
    "detr": Detr(),
    "detr-sigmoid": DetrSigmoid(),
    "rfdetr": RfDetr(),
    "fcos": Fcos(),
    "xyxy": Xyxy(),
}


def is_in_unit_range(values: np.ndarray) -> bool:
    return bool(-1e-3 <= values.min() <= values.max() <= 1.001)


def _are_class_ids(values: np.ndarray) -> bool:
    return bool((values == values.round().clip(0)).all())


def _has_rfdetr_names(outputs: tuple[ModelOutput, ...]) -> bool:
    return [output.name for output in outputs] == ["dets", "labels"]


def _is_dense(network: Network, row_count: int) -> bool:
    """Whether the rows are a grid's candidates, not the detections selected from them."""
    cell_counts = _compute_cell_counts(network.size, min_level_count=2)
    is_grid = row_count in cell_counts or row_count / 3 in cell_counts
    return "TopK" not in network.operators and (is_grid or row_count > _MAX_DETECTION_COUNT)


def _is_cxcywh_in_pixels(rows: np.ndarray, size: Size) -> bool:
    """Whether `rows` are cxcywh in pixels. A dense detector's centres span the input."""
    spans_input = np.ptp(rows[:, 0]) > size[1] / 4 and np.ptp(rows[:, 1]) > size[0] / 4
    return bool(spans_input and np.median(rows[:, 0]) > size[1] / 8) and not _is_xyxy_in_pixels(
        rows
    )


def _is_xyxy_in_pixels(rows: np.ndarray) -> bool:
    """Without a distribution over distances, background boxes can have small negative sizes."""
    extent = np.median(rows[:, :4].max(1))
    return bool(rows[:, :4].max() > 2) and _has_ordered_corners(rows, tolerance=extent / 8)


def _are_detections_in_pixels(boxes: np.ndarray, scores: np.ndarray) -> bool:
    """Only confident rows are checked: training leaves the others' corners in any order."""
    confident = boxes[scores > _CONFIDENT_SCORE]
    return (
        boxes.max() > 2
        and not _is_normalized_cxcywh(boxes[boxes.any(1)])
        and (not len(confident) or _has_ordered_corners(confident))
    )


def _is_normalized_cxcywh(boxes: np.ndarray) -> bool:
    """RF-DETR's boxes pass through no sigmoid, so some lie outside 0..1."""
    return bool((np.abs(boxes - 0.5) < 0.75).mean() > 0.9) and not _has_ordered_corners(boxes)


def _has_ordered_corners(rows: np.ndarray, tolerance: float = 0) -> bool:
    return bool((rows[:, 2:4] + tolerance >= rows[:, :2]).all(1).mean() > 0.95)


def _compute_cell_counts(size: Size, min_level_count: int = 1) -> set[int]:
    """Return the total cell count of each contiguous range of pyramid strides from 4 to 128."""
    cells = [-(-size[0] // 2**level) * -(-size[1] // 2**level) for level in range(2, 8)]
    return {
        sum(cells[start:stop])
        for start, stop in itertools.combinations(range(len(cells) + 1), 2)
        if stop - start >= min_level_count
    }
