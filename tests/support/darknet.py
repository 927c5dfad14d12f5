"""Seeded Darknet files, written without the code under test."""

import struct

import numpy as np

SMALL_CFG = """[net]
width=64
height=64
channels=3

[convolutional]
batch_normalize=1
filters=16
size=3
stride=2
pad=1
activation=leaky

[maxpool]
size=2
stride=2

[convolutional]
batch_normalize=1
filters=16
size=3
pad=1
activation=mish

[convolutional]
batch_normalize=1
filters=32
size=3
stride=2
pad=1
activation=leaky

[convolutional]
filters=14
size=1
activation=linear

[yolo]
mask=0,1
anchors=16,20, 30,28
classes=2
num=2
"""


def generate_weights(cfg, seed=0, version=(0, 2, 5)):
    """Return a weights file whose activations have unit scale at any network depth."""
    rng = np.random.default_rng(seed)
    sections = []
    for line in cfg.splitlines():
        line = line.split("#")[0].replace(" ", "")
        if line.startswith("["):
            sections.append({"kind": line[1:-1]})
        elif line:
            sections[-1].update([line.split("=")])
    net_section, *layers = sections
    values = []
    channels = []
    in_channels = int(net_section["channels"])
    for layer, next_layer in zip(layers, [*layers[1:], net_section], strict=True):
        groups = int(layer.get("groups", 1))
        if layer["kind"] == "route":
            in_channels = sum(channels[int(i)] for i in layer["layers"].split(",")) // groups
        elif layer["kind"] == "convolutional":
            filters = int(layer["filters"])
            fan_in = in_channels // groups * int(layer["size"]) ** 2
            values.append(rng.normal(0, 0.2, filters))
            if int(layer.get("batch_normalize", 0)):
                values += [rng.uniform(0.8, 1.2, filters), rng.normal(0, 0.2, filters)]
                values.append(rng.uniform(0.7, 1.3, filters))
            gain = {"shortcut": 0.3, "yolo": 0.5}.get(next_layer["kind"], 1.25)
            gain *= 0.8 if layer.get("activation") == "linear" else 1
            values.append(rng.standard_normal(filters * fan_in, np.float32) * (gain / fan_in**0.5))
            in_channels = filters
        channels.append(in_channels)
    header = struct.pack("<3iq" if version[0] * 10 + version[1] >= 2 else "<4i", *version, 64000)
    return header + b"".join(array.astype("<f4").tobytes() for array in values)


def write_darknet(directory, cfg=SMALL_CFG, names="disc\nwedge\n", weights=None):
    paths = {
        "cfg": directory / "net.cfg",
        "weights": directory / "net.weights",
        "names": directory / "net.names",
    }
    paths["cfg"].write_bytes(cfg.encode())
    paths["weights"].write_bytes(generate_weights(cfg) if weights is None else weights)
    paths["names"].write_bytes(names.encode())
    return paths
