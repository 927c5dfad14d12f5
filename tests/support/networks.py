"""Networks with fixed weights whose expected output is known for any image."""

import numpy as np
import onnx

from maskrt.core.manifest import CrfSettings, Preprocessing, SalientSettings
from maskrt.export.bundling.assembly import assemble
from maskrt.export.graph.builder import Builder, make_value_info

_Y, _X = (np.indices((64, 64)) + 0.5) / 64
# The lower left half of the box, which has no flip or rotation symmetry.
WEDGE_DICTIONARY = np.stack([_Y - _X, np.ones((64, 64))]).astype(np.float32)


def write_red_box_network(directory, height=96, width=128):
    """Detects the bounding box of all red pixels as a wedge. A decoy scores below default conf."""
    op = Builder("finder")
    red, green = (op("Slice", "pixels", [channel], [channel + 1], [1]) for channel in (0, 1))
    is_red = op("Cast", op("Greater", op("Sub", red, green), 0.5), to=onnx.TensorProto.FLOAT)
    starts = []
    stops = []
    for axis, side in ((2, width), (3, height)):
        projection = op("ReduceMax", is_red, [axis], keepdims=0)
        ramp = np.arange(1.0, side + 1)
        starts.append(
            op("Sub", float(side), op("ReduceMax", op("Mul", projection, ramp[::-1]), [2]))
        )
        stops.append(op("ReduceMax", op("Mul", projection, ramp), [2]))
    has_red = op("ReduceMax", is_red, [2, 3], keepdims=0)
    has_red = op("Unsqueeze", has_red, [2])
    op("Mul", op("Concat", *starts, *stops, axis=2), [[0.5], [1.0]], out="boxes")
    op("Mul", has_red, [[0.1, 0.0], [0.0, 0.9]], out="scores")
    op("Mul", has_red, [[0.0, 1.0], [1.0, 0.0]], out="coefficients")
    widths = {"boxes": 4, "scores": 2, "coefficients": 2}
    outputs = [make_value_info(name, np.float32, ["n", 2, size]) for name, size in widths.items()]
    model = op.make_model(
        "finder", [make_value_info("pixels", np.float32, ["n", 3, height, width])], outputs
    )
    paths = {
        "network": directory / "net.onnx",
        "dictionary": directory / "atoms.npy",
        "names": directory / "names.txt",
    }
    onnx.save(model, paths["network"])
    np.save(paths["dictionary"], WEDGE_DICTIONARY)
    paths["names"].write_text("decoy\nwedge\n")
    return paths


def make_red_box_image(height, width, box):
    image = np.full((height, width, 3), 40, np.uint8)
    image[box[1] : box[3], box[0] : box[2]] = 255, 0, 0
    return image


def make_colour_mdnn(side=96):
    """An MDNN bundle: bright pixels are salient, features are colours, and the count is 2."""
    image = make_value_info("image", np.uint8, ["batch", 3, side, side])
    dsn = Builder("dsn")
    dfcn = Builder("dfcn")
    mean = dsn("ReduceMean", dsn("Cast", "image", to=onnx.TensorProto.FLOAT), [1, 2, 3], keepdims=0)
    dsn(
        "Add",
        dsn("Mul", dsn("Unsqueeze", mean, [1]), 0.0),
        [[0.0, 1.0, 0.0, 0.0]],
        out="counts",
    )
    dfcn("Cast", "image", to=onnx.TensorProto.FLOAT, out="pixels")
    dfcn("Mul", "pixels", 0.1, out="features")
    dfcn(
        "Sigmoid",
        dfcn("Mul", dfcn("Sub", dfcn("ReduceMax", "pixels", [1]), 128.0), 0.03),
        out="saliency",
    )
    maps = [
        make_value_info(name, np.float32, ["batch", channels, side, side])
        for name, channels in (("saliency", 1), ("features", 3))
    ]
    graphs = {
        "dsn": dsn.make_model(
            "dsn", [image], [make_value_info("counts", np.float32, ["batch", 4])]
        ),
        "dfcn": dfcn.make_model("dfcn", [image], maps),
    }
    return assemble(
        graphs,
        pipeline="mdnn",
        labels=("object",),
        preprocessing=Preprocessing(side, side),
        salient=SalientSettings(1, "spectral"),
    )


GRID_CELLS = 10  # along each side


def make_grid_detector(letterbox=False):
    """One candidate per cell of a 10x10 grid. Red sets its score and green its mask.

    The head reads a detector output and every kept input, so misaligned rows change the masks.
    """
    side = 4 * GRID_CELLS
    cell_count = GRID_CELLS**2
    op = Builder("grid")
    pixels = op("Div", op("Cast", "image", to=onnx.TensorProto.FLOAT), 255.0)
    cells = op("AveragePool", pixels, kernel_shape=[4, 4], strides=[4, 4])
    cells = op("Reshape", cells, [0, 3, cell_count])
    red, green = (op("Slice", cells, [channel], [channel + 1], [1]) for channel in (0, 1))
    odd = np.arange(cell_count) % 2
    ranks = np.linspace(1, 0.5, cell_count)  # no two scores tie
    op("Mul", red, [(1 - odd) * ranks, odd * ranks], out="scores")
    y, x = np.indices((GRID_CELLS, GRID_CELLS)).reshape(2, -1) * 4
    corners = np.stack([x + 0.21, y + 0.33, x + 3.87, y + 3.71], axis=1)
    op("Add", op("Mul", op("Transpose", red, perm=[0, 2, 1]), 0.0), corners, out="boxes")
    op("Reshape", green, [0, cell_count], out="greens")
    greens = make_value_info("greens", np.float32, ["batch", cell_count])
    outputs = [
        make_value_info("boxes", np.float32, ["batch", cell_count, 4]),
        make_value_info("scores", np.float32, ["batch", 2, cell_count]),
        greens,
    ]
    detector = op.make_model(
        "grid", [make_value_info("image", np.uint8, ["batch", 3, side, side])], outputs
    )

    op = Builder("grid head")
    slopes = op("Sub", op("Cast", "kept_classes", to=onnx.TensorProto.FLOAT), 0.5)
    levels = op("GatherElements", "greens", "kept_indices", axis=1)
    offsets = op("Sub", op("Unsqueeze", levels, [2]), op("ReduceMean", "kept_boxes", [2]))
    terms = op("Unsqueeze", slopes, [2]), op("Mul", offsets, 0.3)
    op("Concat", *terms, axis=2, out="kept_coefficients")
    inputs = [
        greens,
        make_value_info("kept_boxes", np.float32, ["batch", "kept", 4]),
        *(
            make_value_info(name, np.int32, ["batch", "kept"])
            for name in ("kept_classes", "kept_indices")
        ),
    ]
    coefficients = make_value_info("kept_coefficients", np.float32, ["batch", "kept", 2])
    return assemble(
        {"detector": detector, "head": op.make_model("grid head", inputs, [coefficients])},
        WEDGE_DICTIONARY,
        pipeline="usd",
        labels=("even", "odd"),
        preprocessing=Preprocessing(side, side, letterbox=letterbox),
    )


def make_grid_image(object_count, height=120, width=160, seed=0):
    """An image in which `make_grid_detector` detects `object_count` objects."""
    rng = np.random.default_rng(seed)
    cells = rng.integers(0, 256, (GRID_CELLS**2, 3), np.uint8)
    cells[:, 0] = 255 * (rng.permutation(len(cells)) < object_count)
    rows, columns = (np.arange(size) * GRID_CELLS // size for size in (height, width))
    return cells[rows[:, None] * GRID_CELLS + columns]


def make_voting_mdnn(side=48):
    """An MDNN bundle with box votes: pixels of each primary colour vote for one box."""
    image = make_value_info("image", np.uint8, ["batch", 3, side, side])
    op = Builder("votes")
    pixels = op("Div", op("Cast", "image", to=onnx.TensorProto.FLOAT), 255.0)
    op(
        "Conv",
        op("Softmax", op("Mul", pixels, 200.0), axis=1),
        100 * VOTED_BOXES.T[..., None, None],
        out="features",
    )
    op("Add", op("Mul", op("ReduceMax", pixels, [1]), 0.9), 0.05, out="saliency")
    outputs = [
        make_value_info(name, np.float32, ["batch", channels, side, side])
        for name, channels in (("saliency", 1), ("features", 4))
    ]
    dsn = onnx.load_from_string(make_colour_mdnn(side).graph("dsn"))
    return assemble(
        {"dsn": dsn, "dfcn": op.make_model("votes", [image], outputs)},
        pipeline="mdnn",
        labels=("object",),
        preprocessing=Preprocessing(side, side),
        salient=SalientSettings(1, "boxes", CrfSettings(iterations=1)),
    )


VOTED_BOXES = np.array([[0.1, 0.2, 0.4, 0.9], [0.4, 0.3, 0.6, 0.8], [0.7, 0.1, 0.95, 0.5]])


def make_voting_image(object_count, height=96, width=144):
    image = np.zeros((height, width, 3), np.uint8)
    boxes = np.rint(VOTED_BOXES * ([width, height] * 2)).astype(int)
    for channel, (left, top, right, bottom) in enumerate(boxes[:object_count]):
        image[top:bottom, left:right, channel] = 255 - 10 * channel
    return image
