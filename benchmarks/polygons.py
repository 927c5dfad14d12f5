"""Times `masks.polygons()` against Ultralytics' `masks.xy` at 1080p, and checks their accuracy.

The masks are a COCO file's annotations, scaled to 1920x1080. Run it in an environment that has
both packages: python benchmarks/polygons.py ANNOTATIONS.json
"""

import os
import sys

import numpy as np
import torch
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from scipy import ndimage
from timing import describe_machine, time_interleaved

from maskrt import Masks

SIZE = (1080, 1920)
MASK_COUNT = 100


def compute_ious(polygons: list[list[np.ndarray]], masks: Masks) -> np.ndarray:
    ious = []
    for rings, expected in zip(polygons, masks.rle(), strict=True):
        parts = coco_mask.frPyObjects([ring.ravel().tolist() for ring in rings], *masks.size)
        ious.append(coco_mask.iou([coco_mask.merge(parts)], [expected], [0])[0, 0])
    return np.array(ious)


def scale_mask(mask: np.ndarray) -> np.ndarray:
    smooth = torch.from_numpy(ndimage.gaussian_filter(mask.astype(np.float32), 0.7))
    return (
        torch.nn.functional.interpolate(smooth[None, None], SIZE, mode="bilinear")[0, 0].numpy()
        > 0.5
    )


if __name__ == "__main__":
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")
    from ultralytics.engine.results import Masks as PeerMasks

    dataset = COCO(sys.argv[1])
    annotations = [item for item in dataset.anns.values() if item["area"] > 32 * 32]
    all_masks = [Masks.from_dense(dataset.annToMask(item)[None]) for item in annotations]
    ious = np.concatenate([compute_ious(masks.polygons(), masks) for masks in all_masks])
    print(describe_machine("numba", "ultralytics"))
    print(f"{len(ious)} masks at source size: IoU mean {ious.mean():.4f}, min {ious.min():.4f}")

    selected = annotations[:: len(annotations) // MASK_COUNT][:MASK_COUNT]
    dense = np.stack([scale_mask(dataset.annToMask(item)) for item in selected])
    masks, tensor = Masks.from_dense(dense), torch.from_numpy(dense.view(np.uint8))
    jobs = {"maskrt": masks.polygons, "Ultralytics": lambda: PeerMasks(tensor, SIZE).xy}
    polygons = {"maskrt": masks.polygons(), "Ultralytics": [[xy] for xy in jobs["Ultralytics"]()]}
    for name, milliseconds in time_interleaved(jobs, rounds=3, runs=3).items():
        ious = compute_ious(polygons[name], masks)
        vertex_count = sum(len(ring) for rings in polygons[name] for ring in rings)
        print(
            f"{name:12} {milliseconds:7.1f} ms for {len(masks)} masks, {vertex_count} vertices, "
            f"IoU mean {ious.mean():.4f}, min {ious.min():.4f}"
        )
