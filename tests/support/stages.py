"""A seeded detector with a known backbone, neck and head."""

from maskrt.export.graph.attach_head import detach_head
from maskrt.export.importers.darknet import import_darknet
from support.darknet import write_darknet

CONVOLUTION_COUNTS = {"backbone": 3, "neck": 2, "head": 2}  # convolutions per stage


def _format_convolution(filters, stride=1, activation="leaky"):
    return f"[convolutional]\nfilters={filters}\nsize=3\nstride={stride}\npad=1\n{activation=!s}\n"


_PREDICTION_LAYERS = _format_convolution(7, activation="linear")
_PREDICTION_LAYERS += "[yolo]\nmask=0\nanchors=16,20\nclasses=2\nnum=1\n"
CFG = "".join(
    [
        "[net]\nwidth=32\nheight=32\nchannels=3\n",
        _format_convolution(8, 2) + _format_convolution(8, 2) + _format_convolution(32, 2),
        _format_convolution(16) + _PREDICTION_LAYERS,
        "[route]\nlayers=3\n[upsample]\nstride=2\n[route]\nlayers=-1,1\n",
        _format_convolution(16) + _PREDICTION_LAYERS,
    ]
)


def build_staged_detector(directory):
    """Return a bundle that also outputs its taps, as a detector with a mask head does."""
    bundle = import_darknet(**write_darknet(directory, CFG))
    return detach_head(bundle, [tap.name for tap in bundle.manifest.taps])
