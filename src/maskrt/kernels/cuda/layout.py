from maskrt.kernels.cuda.batch import CudaBatch
from maskrt.kernels.cuda.launch import launch_kernel
from maskrt.kernels.device import Array
from maskrt.kernels.layout import MaskGrid
from maskrt.kernels.nms import Kept

PASTE_BLOCKS = 32  # for each mask; threads loop over one of more words
_SEGMENTER_ROWS = 16  # of each image that are pasted in parallel; blocks loop over more


def lay_out_boxes(
    batch: CudaBatch, kept: Kept, canvas: tuple[int, int], grid: MaskGrid, tables: Array
) -> None:
    geometry = batch.frames, batch.options, batch.size, *canvas, *map(int, grid)
    row_capacity = kept.boxes.shape[1]
    launch_kernel(
        "layout", "lay_out_boxes", (1,), *geometry, *kept, row_capacity, tables, tables.shape[1]
    )


def count_block_rows(tables: Array, max_rows: int) -> int:
    return max_rows


def select_rows(tables: Array, unit_boxes: Array, class_ids: Array, indices: Array) -> None:
    outputs = class_ids.shape[1], unit_boxes, class_ids, indices
    launch_kernel("layout", "select_rows", (len(tables),), tables, tables.shape[1], *outputs)


def paste_rows(batch: CudaBatch, shapes: Array, tables: Array) -> None:
    image_count, block_rows, columns, rows = shapes.shape
    grid = PASTE_BLOCKS, image_count * block_rows
    target = tables, tables.shape[1], block_rows, batch.mask_buffer
    launch_kernel("shapes", "paste_rows", grid, shapes, columns, rows, *target)


def paste_segmenter_rows(
    batch: CudaBatch, coefficients: Array | None, maps: Array, tables: Array
) -> None:
    if coefficients is None:
        source = maps, 0, maps, maps.shape[1]
    else:
        source = coefficients, maps.shape[1], maps, coefficients.shape[2]
    grid = PASTE_BLOCKS, len(tables) * _SEGMENTER_ROWS
    target = tables, tables.shape[1], _SEGMENTER_ROWS, batch.mask_buffer
    launch_kernel("shapes", "paste_segmenter_rows", grid, *source, *maps.shape[2:], *target)
