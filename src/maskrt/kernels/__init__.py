"""Pre- and post-processing. Functions take NumPy or CuPy arrays, and run on their device."""

from maskrt.kernels.crf import dense_crf
from maskrt.kernels.nms import Kept, nms
from maskrt.kernels.resize import resize, shrink
from maskrt.kernels.shapes import decode_masks, paste_masks
from maskrt.kernels.spectral import affinity, cluster_region, fractile_kmeans, smallest_eigenvectors
from maskrt.kernels.superpixels import connected_regions, slic, superpixel_means

__all__ = [
    "Kept",
    "affinity",
    "cluster_region",
    "connected_regions",
    "decode_masks",
    "dense_crf",
    "fractile_kmeans",
    "nms",
    "paste_masks",
    "resize",
    "shrink",
    "slic",
    "smallest_eigenvectors",
    "superpixel_means",
]
