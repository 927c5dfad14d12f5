"""The example client for single graphs."""

import runpy
from pathlib import Path

import onnx
import onnxruntime

CLIENT_PATH = Path(__file__).parents[2] / "examples/single_graph/client.py"
_CLIENT = runpy.run_path(str(CLIENT_PATH))
paste_mask = _CLIENT["paste_mask"]


def open_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def open_client(model):
    return _CLIENT["Client"](open_session(model))
