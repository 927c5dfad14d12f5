"""The names that the released docs and examples show. Removing one needs a changelog step."""

import inspect
from pkgutil import resolve_name

import pytest

from maskrt.cli import cli

# For each function or class, the parameters that the docs show. "*" ends the positional ones.
PARAMETERS = {
    "maskrt:load": "model device * conf iou max_instances batch_size threads count clustering "
    "engine",
    "maskrt:masks_for": "image boxes",
    "maskrt:stream": "model sources",
    "maskrt:bench": "model images annotations",
    "maskrt:Tracer": "device",
    "maskrt:Instances.plot": "image",
    "maskrt.media.images:sample_photos": "",
    "maskrt.kernels:resize": "image out letterbox",
    "maskrt.kernels:shrink": "image out",
    "maskrt.kernels:nms": "boxes scores conf iou limit",
    "maskrt.kernels:decode_masks": "coefficients dictionary boxes size",
    "maskrt.kernels:paste_masks": "shapes boxes size",
    "maskrt.kernels:dense_crf": "image probability",
    "maskrt.kernels:slic": "image segments",
    "maskrt.kernels:connected_regions": "labels",
    "maskrt.kernels:superpixel_means": "features labels count",
    "maskrt.kernels:affinity": "means positions",
    "maskrt.kernels:smallest_eigenvectors": "weights count",
    "maskrt.kernels:fractile_kmeans": "points order_by count",
    "maskrt.kernels:cluster_region": "image region features count most",
    "maskrt.serving.access:Access": "api_key",
    "maskrt.serving.app:create_app": "service access",
    "maskrt.serving.server:serving": "service access * port",
    "maskrt.serving.service:Service": "name",
    "maskrt.serving.service:Service.load": "model",
    "maskrt.serving.limits:Limits": "* max_queue",
    "maskrt.serving.deployment:deployment": "model * replicas device limits",
}
ATTRIBUTES = {
    "maskrt": "MaskrtError Model Instances Masks",
    "maskrt:Model": "device engine labels",
    "maskrt:Instances": "boxes scores class_ids labels size masks saliency to_supervision records",
    "maskrt:Masks": "dense rle crops windows label_map areas boxes",
    "maskrt:Tracer": "stages_ms totals_ms e_index e_index_legacy",
    "maskrt.runtime.streams:Frame": "source index time image instances dropped arrived plot",
    "maskrt.runtime.streams:Stream": "close",
    "maskrt.benchmarks.runs:Run": "stages_ms total_ms e_index ap_e",
}
MODEL_OPTIONS = "-m --device --engine --conf --iou --max-instances --count --clustering --threads"
OPTIONS = {
    "segment": f"{MODEL_OPTIONS} -o --samples --batch-size --cutouts --label-maps --no-overlays "
    "--overwrite --coco --coco-ids --map --ray --ray-address",
    "export": "-o --cfg --weights --names --size --onnx --dictionary --layout --tensor --mean "
    "--std --letterbox --stretch --tap --backbone-end --neck-end --head --dsn --dfcn --precision "
    "--calibration --overwrite",
    "fit": "-o --images --annotations --head --dictionary --atoms --views --epochs --cache-gb "
    "--seed --sam --labels --objects --checkpoints --dsn --dfcn --size",
    "build": "--batch-size --max-instances --rtx",
    "eval": f"{MODEL_OPTIONS} --images --annotations --json --map",
    "bench": "-m --engine --images --annotations --json --html --frame-size --batch-size --runs "
    "--baseline --fail-on-regression --saved --tolerance --no-cold-start --max-instances",
    "serve": f"{MODEL_OPTIONS} --host --port --name --api-key-file --no-auth --max-bytes "
    "--max-pixels --max-queue --timeout --batch-size --workers --ray --ray-address --replicas",
    "doctor": "",
}


@pytest.mark.parametrize("name", PARAMETERS)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from importing Ray Serve
def test_function_keeps_its_parameters(name):
    if "deployment" in name:
        pytest.importorskip("ray")
    positional, _, keywords = PARAMETERS[name].partition("*")
    actual = [key for key in inspect.signature(resolve_name(name)).parameters if key != "self"]
    assert actual[: len(positional.split())] == positional.split()
    assert set(keywords.split()) <= set(actual)


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_object_keeps_its_attributes(name):
    owner = resolve_name(name)
    actual = {*dir(owner), *getattr(owner, "__annotations__", ())}
    assert set(ATTRIBUTES[name].split()) - actual == set()


@pytest.mark.parametrize("command", OPTIONS)
def test_command_keeps_its_options(command):
    parameters = cli.commands[command].params
    actual = {name for option in parameters for name in (*option.opts, *option.secondary_opts)}
    assert set(OPTIONS[command].split()) - actual == set()
