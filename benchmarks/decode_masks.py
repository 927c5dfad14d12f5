"""Times 100 masks on a 1080p frame: decoding against cv2.resize, and RLE against pycocotools.

The shapes use the pretrained dictionary, with the coefficients of seeded ellipses.
"""

import cv2
import numpy as np
from pycocotools import mask as coco
from timing import describe_machine, time_interleaved

from maskrt.export.presets.head_paths import PRETRAINED_HEADS_DIRECTORY
from maskrt.kernels import decode_masks
from maskrt.kernels.shapes import to_column_major

MASK_COUNT = 100
SIZE = (1080, 1920)


def compare_decoders(min_side: int, max_side: int) -> None:
    rng = np.random.default_rng(0)
    dictionary = np.load(PRETRAINED_HEADS_DIRECTORY / "usd-yolov4-tiny" / "dictionary.npy")
    atoms = dictionary.reshape(len(dictionary), -1)
    y, x = np.indices(dictionary.shape[1:]).reshape(2, -1) / 32 - 1
    shear = rng.uniform(-1.5, 1.5, (MASK_COUNT, 1))
    coefficients = (
        np.sign(1 - shear**2 / 4 - (x * x + shear * x * y + y * y)).astype(np.float32) @ atoms.T
    )
    sides = rng.integers(min_side, max_side, (MASK_COUNT, 2))
    corners = rng.integers(0, SIZE[::-1] - sides)
    boxes = np.hstack([corners, corners + sides]).astype(np.float32)

    def decode_per_box() -> list[np.ndarray]:
        shapes = (coefficients @ atoms).reshape(MASK_COUNT, *dictionary.shape[1:])
        return [
            cv2.resize(shape, side) > 0 for shape, side in zip(shapes, sides.tolist(), strict=True)
        ]

    dictionary = to_column_major(dictionary)  # the runtime's memory layout
    masks = decode_masks(coefficients, dictionary, boxes, SIZE)
    # Dense and in the memory order that pycocotools requires, so only its encoding is timed.
    dense = np.asfortranarray(masks.dense().view(np.uint8).transpose(1, 2, 0))
    assert (
        np.mean([(a == b).mean() for a, b in zip(masks.crops(), decode_per_box(), strict=True)])
        > 0.9999
    )
    assert [rle["counts"].encode() for rle in masks.rle()] == [
        rle["counts"] for rle in coco.encode(dense)
    ]
    for job, run_maskrt, run_peer in (
        ("decode", lambda: decode_masks(coefficients, dictionary, boxes, SIZE), decode_per_box),
        ("RLE", masks.rle, lambda: coco.encode(dense)),
    ):
        maskrt_ms, peer_ms = time_interleaved(
            {"maskrt": run_maskrt, "peer": run_peer}, rounds=4
        ).values()
        times = f"{maskrt_ms:9.2f}  {peer_ms:7.2f}  {peer_ms / maskrt_ms:7.1f}x"
        print(f"{min_side:4} to {max_side:4}  {job:6}  {times}")


if __name__ == "__main__":
    print(describe_machine("numba", "numpy", "pycocotools"), f"; OpenCV {cv2.__version__}", sep="")
    print("box side, px  job     maskrt ms  peer ms  speed-up")
    for bounds in ((16, 64), (32, 400), (300, 1000)):
        compare_decoders(*bounds)
