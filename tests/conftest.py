import functools
import json
import shutil
import sys

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

import maskrt
from maskrt.core.files import compute_sha256
from maskrt.core.ray_cluster import configure_ray_environment
from maskrt.kernels.device import CPU, get_cuda_device
from support import fake_cupy
from support.shared import get_shared_path

configure_ray_environment(None)  # before a test module imports Ray
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.register_profile(
    "few", settings.get_profile("seeded"), max_examples=3
)  # under a sanitizer
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Slow tests go first, so that parallel workers finish together."""
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


@functools.cache
def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


@pytest.fixture
def cuda_on_host(monkeypatch):
    if not (shutil.which("g++") and sys.platform == "linux"):
        pytest.skip("running CUDA kernels on the host needs g++ on Linux")
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy)
    return get_cuda_device()


@pytest.fixture
def gpu(request):
    return get_cuda_device() if has_gpu() else request.getfixturevalue("cuda_on_host")


@pytest.fixture(params=["cpu", "gpu" if has_gpu() else "cuda-on-host"])
def device(request):
    """Each device in turn: the CPU, then a real GPU or, with none, the same kernels on the host."""
    return CPU if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture(scope="session")
def session_directory(request, tmp_path_factory):
    """A temporary directory that all of this run's pytest-xdist workers share."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if hasattr(request.config, "workerinput") else base


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, session_directory):
    """Each worker has its own cache, except for the presets, which are built once under a lock."""
    cache = tmp_path_factory.mktemp("cache")
    (session_directory / "presets").mkdir(exist_ok=True)
    (cache / "presets").symlink_to(session_directory / "presets", target_is_directory=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MASKRT_CACHE", str(cache))
        patch.delenv("MASKRT_WEIGHTS", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def disable_onnx_runtime_spinning():
    """With a worker on every core, a thread that spins takes its time from another test."""
    import onnxruntime

    class SessionOptions(onnxruntime.SessionOptions):
        def __init__(self):
            super().__init__()
            self.add_session_config_entry("session.intra_op.allow_spinning", "0")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxruntime, "SessionOptions", SessionOptions)
        yield


@pytest.fixture
def evaluate_on_coco(run_cli):
    def evaluate_model(model, output_path):
        data = (
            "--images",
            get_shared_path("data/coco/val"),
            "--annotations",
            get_shared_path("data/coco/val.json"),
        )
        run_cli("eval", "-m", model, *data, "--json", output_path)
        return json.loads(output_path.read_text())

    return evaluate_model


@pytest.fixture
def preset_evaluation(evaluate_on_coco, published_weights, session_directory):
    """The metrics of `maskrt eval` for usd-yolov4-tiny, and its records by each image's hash.

    The evaluation runs once for all workers.
    """
    records = {}
    segment = maskrt.Model.__call__

    def segment_and_record(model, image):
        assert model.settings.conf == 0.005
        instances = segment(model, image)
        records[compute_sha256(image.tobytes())] = instances.records()
        return instances

    path = session_directory / "usd-yolov4-tiny.json"
    with FileLock(f"{path}.lock"), pytest.MonkeyPatch.context() as patch:
        if not path.exists():
            patch.setattr(maskrt.Model, "__call__", segment_and_record)
            metrics = evaluate_on_coco("usd-yolov4-tiny", session_directory / "metrics.json")
            path.write_text(json.dumps([metrics, records]))
        return json.loads(path.read_text())


@pytest.fixture
def preset_metrics(preset_evaluation):
    return preset_evaluation[0]


@pytest.fixture
def published_weights(monkeypatch):
    monkeypatch.setenv("MASKRT_WEIGHTS", str(get_shared_path("weights")))


@pytest.fixture(scope="session")
def red_box_bundle(tmp_path_factory):
    """The directory of a bundle that detects red boxes."""
    from maskrt.export.importers.end_to_end import import_end_to_end
    from support.networks import write_red_box_network

    directory = tmp_path_factory.mktemp("finder")
    import_end_to_end(**write_red_box_network(directory)).write(directory / "bundle")
    return directory / "bundle"


@pytest.fixture
def run_cli():
    """Run the command line in this process, and check its exit status."""
    from click.testing import CliRunner

    from maskrt.cli import cli

    def invoke_cli(*arguments, status=0):
        result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return invoke_cli


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run_segment(run_cli, red_box_bundle, output_directory):
    """Run `segment` with the red box bundle. An option among the arguments overrides these."""
    return lambda *arguments, output_directory=output_directory, status=0: run_cli(
        "segment", "-m", red_box_bundle, "-o", output_directory, *arguments, status=status
    )
