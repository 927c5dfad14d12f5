import numpy as np

from maskrt.kernels.cuda.launch import count_blocks, launch_kernel
from maskrt.kernels.device import Array, get_cuda_device

_RUN_LENGTH = 8  # as in crf.cu


class Lattice:
    """Sized for the worst case, since the number of points never leaves the device."""

    def __init__(self, image: Array, embedding: Array) -> None:
        xp = get_cuda_device().xp
        height, width, _ = image.shape
        self.pixel_count = pixel_count = height * width
        vertex_count = 6 * pixel_count
        slot_count = 1 << (vertex_count + vertex_count // 4).bit_length()
        keys = xp.zeros(slot_count, np.uint64)
        ids = xp.empty(slot_count, np.int32)
        point_keys = xp.empty(vertex_count + 1, np.uint64)
        self.count = xp.zeros(1, np.int32)
        self.points = xp.empty(vertex_count, np.int32)
        self.weights = xp.empty(vertex_count, np.float32)
        self.neighbours = xp.empty((vertex_count + 1, 6, 2), np.int32)
        self.sums = [xp.zeros(vertex_count + 1, np.uint64) for _ in range(2)]
        table = keys, ids, slot_count, self.count, point_keys
        launch_kernel(
            "crf",
            "build_lattice",
            (count_blocks(pixel_count),),
            image,
            pixel_count,
            width,
            embedding,
            *table,
            self.points,
            self.weights,
        )
        launch_kernel(
            "crf",
            "link_points",
            (count_blocks(vertex_count),),
            *table,
            vertex_count,
            self.points,
            self.neighbours,
        )

    def filter_values(self, values: Array) -> Array:
        source, target = self.sums
        out = get_cuda_device().xp.empty_like(values)
        vertices = (self.pixel_count, self.points, self.weights)
        strided_grid = (count_blocks(self.pixel_count // 8),)
        launch_kernel("crf", "clear_sums", strided_grid, self.count, source)
        splat_grid = count_blocks(-(-self.pixel_count // _RUN_LENGTH)), 6
        launch_kernel("crf", "splat_values", splat_grid, values, *vertices, source)
        for axis in range(6):
            launch_kernel(
                "crf", "blur_axis", strided_grid, source, self.neighbours, self.count, axis, target
            )
            source, target = target, source
        launch_kernel(
            "crf", "slice_values", (count_blocks(self.pixel_count),), source, *vertices, out
        )
        return out


def blur_separable(values: Array, taps: Array) -> Array:
    out = get_cuda_device().xp.empty_like(values)
    grid = (count_blocks(values.size),)
    launch_kernel("crf", "blur_image", grid, values, *values.shape, taps, len(taps) // 2, out)
    return out
