import numpy as np

from maskrt.core.jit import jit
from maskrt.core.packed import BAND_ROWS
from maskrt.kernels.batch import HEADER, ROW
from maskrt.kernels.cpu.batch import CpuBatch
from maskrt.kernels.cpu.shapes import paste_prototypes, paste_shape
from maskrt.kernels.layout import MaskGrid
from maskrt.kernels.nms import Kept

_HEADER_BYTES = HEADER.itemsize


@jit
def _view_header(tables: np.ndarray, image: int) -> np.ndarray:
    """An array of one item, because Numba returns a record by value."""
    return tables[image][:_HEADER_BYTES].view(HEADER)


@jit
def _view_rows(tables: np.ndarray, image: int) -> np.ndarray:
    return tables[image][_HEADER_BYTES:].view(ROW)


@jit
def _lay_out_axis(
    row: np.void, axis: int, box: np.ndarray, geometry: tuple[int, ...], spans_input: bool
) -> bool:
    """As in cuda/layout.cu. False if the box has no extent inside the frame, or is NaN."""
    offset, placed_size, canvas_size, source_size, cell_count = geometry
    if not box[axis + 2] > box[axis]:
        return False
    for side in (axis, axis + 2):
        clipped = min(max(np.float64(box[side]), offset), offset + placed_size)
        row["box"][side] = (clipped - offset) / placed_size * source_size
        row["unit_box"][side] = clipped / canvas_size
    start: float = np.float64(row["box"][axis])
    stop: float = np.float64(row["box"][axis + 2])
    first, last = np.ceil(start - 0.5), np.ceil(stop - 0.5)
    if last <= first:  # a box that contains no pixel centre gets the pixel of its own centre
        first = np.floor((start + stop) / 2)
    first = min(max(first, 0), source_size - 1)
    row["window"][axis], row["window"][axis + 2] = first, min(max(last, first + 1), source_size)
    map_start, map_size = start, stop - start
    if spans_input:
        scale = source_size / placed_size
        map_start, map_size = -offset * scale, canvas_size * scale
    step = cell_count / max(map_size, 1e-3)
    row["sampling"][axis], row["sampling"][axis + 2] = (first + 0.5 - map_start) * step - 0.5, step
    return stop > start


@jit
def _lay_out_table(
    tables: np.ndarray,
    image: int,
    word_start: int,
    conf: float,
    x_geometry: tuple[int, ...],
    y_geometry: tuple[int, ...],
    spans_input: bool,
    boxes: np.ndarray,
    scores: np.ndarray,
    class_ids: np.ndarray,
    indices: np.ndarray,
    counts: np.ndarray,
) -> int:
    header, rows = _view_header(tables, image)[0], _view_rows(tables, image)
    count, mask_count, word_stop = 0, 0, word_start
    for index in range(counts[image]):
        row, box = rows[count], boxes[image, index]
        is_valid = True
        for axis, geometry in enumerate((x_geometry, y_geometry)):
            is_valid &= _lay_out_axis(row, axis, box, geometry, spans_input)
        if not is_valid:
            continue
        row["score"], row["class_id"] = scores[image, index], class_ids[image, index]
        row["source_index"], row["word_start"] = indices[image, index], word_stop
        if x_geometry[4] and row["score"] > np.float32(conf):
            window = row["window"]
            word_stop += -((window[1] - window[3]) // BAND_ROWS) * (window[2] - window[0])
            mask_count += 1
        row["word_stop"] = word_stop
        count += 1
    header["count"], header["mask_count"], header["next_row"] = count, mask_count, 0
    header["word_start"], header["word_stop"] = word_start, word_stop
    return word_stop


def lay_out_boxes(
    batch: CpuBatch, kept: Kept, canvas: tuple[int, int], grid: MaskGrid, tables: np.ndarray
) -> None:
    word_stop = 0
    for index, (image, plan) in enumerate(batch.frames):
        left, top, width, height = plan.placement
        x_geometry = left, width, canvas[1], image.shape[1], grid.columns
        y_geometry = top, height, canvas[0], image.shape[0], grid.rows
        conf = float(batch.options[index].conf)
        word_stop = _lay_out_table(
            tables, index, word_stop, conf, x_geometry, y_geometry, grid.spans_input, *kept
        )
    batch.words = np.zeros(word_stop, np.uint32)


def set_offsets(table: np.void, offsets: np.ndarray) -> int:
    """Fill a table's header and its rows' word ranges from `offsets`; return the last offset."""
    count = len(offsets) - 1
    table["count"] = table["mask_count"] = count
    table["next_row"] = 0
    table["word_start"] = offsets[0]
    table["word_stop"] = offsets[-1]
    table["rows"]["word_start"][:count] = offsets[:-1]
    table["rows"]["word_stop"][:count] = offsets[1:]
    return int(offsets[-1])


@jit
def count_block_rows(tables: np.ndarray, max_rows: int) -> int:
    row_count = 0
    for image in range(len(tables)):
        header = _view_header(tables, image)[0]
        row_count = max(row_count, header["mask_count"] - header["next_row"])
    return min(row_count, max_rows)


@jit
def select_rows(
    tables: np.ndarray, unit_boxes: np.ndarray, class_ids: np.ndarray, indices: np.ndarray
) -> None:
    for image in range(len(tables)):
        header, rows = _view_header(tables, image)[0], _view_rows(tables, image)
        for offset in range(class_ids.shape[1]):
            is_valid = header["next_row"] < header["mask_count"]
            row = rows[header["next_row"] if is_valid else 0]
            for side in range(4):
                unit_boxes[image, offset, side] = row["unit_box"][side] if is_valid else 0
            class_ids[image, offset] = row["class_id"] if is_valid else 0
            indices[image, offset] = row["source_index"] if is_valid else 0
            header["next_row"] += 1


def paste_rows(batch: CpuBatch, shapes: np.ndarray, tables: np.ndarray) -> None:
    _paste_rows(shapes, tables, batch.words)


@jit
def _paste_rows(shapes: np.ndarray, tables: np.ndarray, words: np.ndarray) -> None:
    for image in range(len(tables)):
        header, rows = _view_header(tables, image)[0], _view_rows(tables, image)
        first = header["next_row"] - shapes.shape[1]
        for index in range(first, min(header["next_row"], header["mask_count"])):
            row = rows[index]
            out = words[row["word_start"] : row["word_stop"]]
            paste_shape(shapes[image, index - first], row["sampling"][:], row["window"][:], out)


def paste_segmenter_rows(
    batch: CpuBatch, coefficients: np.ndarray | None, maps: np.ndarray, tables: np.ndarray
) -> None:
    if coefficients is None:
        coefficients = np.empty((0, 0, 0), np.float32)
    _paste_segmenter_rows(coefficients, maps, tables, batch.words)


@jit
def _paste_segmenter_rows(
    coefficients: np.ndarray, maps: np.ndarray, tables: np.ndarray, words: np.ndarray
) -> None:
    weights = np.ones(max(coefficients.shape[1], 1), np.float32)
    for image in range(len(tables)):
        header, rows = _view_header(tables, image)[0], _view_rows(tables, image)
        for index in range(header["mask_count"]):
            row = rows[index]
            candidate = row["source_index"]
            for k in range(coefficients.shape[1]):
                weights[k] = coefficients[image, k, candidate]
            prototypes = maps[image] if len(coefficients) else maps[image][candidate:]
            out = words[row["word_start"] : row["word_stop"]]
            paste_prototypes(weights, prototypes, row["sampling"][:], row["window"][:], out)
