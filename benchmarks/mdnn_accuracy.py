"""The `mdnn` preset against its baselines on a directory of masks, with count confusion matrix.

A binary mask's true count is its number of regions, so touching objects there count as one.
A close-up is the image cropped to the central 70% of the width and height of its mask's box.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import ndimage

import maskrt
from maskrt.benchmarks.saliency import compute_matched_precisions
from maskrt.media.datasets.label_maps import find_pairs


def measure_close_up(
    model: maskrt.Model, image: np.ndarray, mask: np.ndarray
) -> tuple[float, bool]:
    """Return the IoU of the union of the close-up's instances, and whether it has none."""
    margins = (
        (axis, round(0.15 * (axis.stop - axis.start)))
        for axis in ndimage.find_objects(mask.view(np.uint8))[0]
    )
    window = tuple(slice(axis.start + margin, axis.stop - margin) for axis, margin in margins)
    instances = model(image[window])
    region, expected = instances.masks.dense().any(axis=0), mask[window]
    return (region & expected).sum() / max((region | expected).sum(), 1), not len(instances)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("masks", type=Path)
    args = parser.parse_args()

    default_model = maskrt.load("mdnn", "cpu")
    spectral_model = maskrt.load("mdnn", "cpu", clustering="spectral")
    precisions: dict[str, list[np.ndarray]] = {
        "default": [],
        "spectral": [],
        "connected regions": [],
    }
    is_single_instance = []
    close_ups = []
    confusion = np.zeros((5, 5), int)
    for pair in find_pairs(args.images, args.masks):
        image, (labels, has_instance_labels) = pair.read()
        count = labels.max() if has_instance_labels else ndimage.label(labels, np.ones((3, 3)))[1]
        instances = default_model(image)
        confusion[min(count, 4), default_model.pipeline.infer([image])["counts"].argmax()] += 1
        if count == 1:
            is_single_instance.append(len(instances) == 1)
        if count and not has_instance_labels:
            close_ups.append(measure_close_up(default_model, image, labels > 0))
        if has_instance_labels:
            regions, region_count = ndimage.label(instances.saliency > 0.5)
            region_masks = maskrt.Masks.from_dense(
                regions == np.arange(1, region_count + 1)[:, None, None]
            )
            for rows, masks in zip(
                precisions.values(),
                (instances.masks, spectral_model(image).masks, region_masks),
                strict=True,
            ):
                rows.append(compute_matched_precisions(masks, labels))
    for name, rows in precisions.items():
        if rows:
            print(
                "{:18} AP^r {:.1f} at 0.5, {:.1f} at 0.7".format(
                    name, *100 * np.concatenate(rows).mean(0)
                )
            )
    if close_ups:
        print("Close-ups: IoU {:.3f}, {:.1%} with no instance".format(*np.mean(close_ups, axis=0)))
    print(
        f"One instance on {sum(is_single_instance)} "
        f"of the {len(is_single_instance)} images with one object"
    )
    print(f"True count (rows: 0 to 4+) by the head's (columns):\n{confusion}")


if __name__ == "__main__":
    main()
