"""Chooses the backend for a device and an engine."""

import logging
from importlib.util import find_spec

from maskrt.core.errors import MaskrtError
from maskrt.kernels.device import get_cuda_device
from maskrt.runtime.backends import Backend
from maskrt.runtime.backends.cpu import CpuBackend
from maskrt.runtime.engines.building import RTX_GPUS, import_tensorrt
from maskrt.runtime.engines.onnx_runtime import find_cuda_provider_error
from maskrt.runtime.settings import ENGINES, Settings

log = logging.getLogger(__name__)


def find_gpu() -> tuple[str, int]:
    """The current GPU's name and compute capability."""
    try:
        runtime = get_cuda_device().xp.cuda.runtime
        properties = runtime.getDeviceProperties(runtime.getDevice())
    except (ImportError, RuntimeError) as error:
        raise MaskrtError(f"CuPy finds no GPU ({error})") from error
    return properties["name"].decode(), 10 * properties["major"] + properties["minor"]


def format_gpu_name(name: str, capability: int) -> str:
    """How a GPU is named in reports, and in the key that building and loading must agree on."""
    return f"{name} (SM {capability})"


def find_engine_error(engine: str, capability: int) -> str | None:
    """Why that library cannot run graphs on this GPU; None if it can."""
    if engine == "onnxruntime":
        return find_cuda_provider_error()
    if engine == "rtx" and capability not in RTX_GPUS:
        return f"TensorRT-RTX does not serve SM {capability}"
    try:
        import_tensorrt(rtx=engine == "rtx")
    except (MaskrtError, ImportError, OSError) as error:
        return str(error)
    return None


def open_backend(device: str, settings: Settings) -> Backend:
    """A GPU that was requested and is unavailable is an error; "auto" then takes the CPU."""
    if device not in ("auto", "cpu", "cuda"):
        raise MaskrtError(
            f"device must be auto, cpu or cuda, got {device!r}; "
            "choose a GPU with CUDA_VISIBLE_DEVICES"
        )
    requires_gpu = device == "cuda" or settings.engine in ("tensorrt", "rtx")
    if device == "cpu" and requires_gpu:
        raise MaskrtError(f"the {settings.engine} engine needs device cuda")
    if device == "cpu" or not (requires_gpu or find_spec("cupy")):
        return CpuBackend(settings.threads)
    try:
        name, capability = find_gpu()
        engine = _choose_engine(settings.engine, capability)
    except MaskrtError as error:
        if requires_gpu:
            raise MaskrtError(f"device cuda cannot be had: {error}; see maskrt doctor") from error
        log.info("Not using a GPU: %s", error)
        return CpuBackend(settings.threads)
    from maskrt.runtime.backends.gpu import OnnxRuntimeBackend, TensorRtBackend

    backend_type = OnnxRuntimeBackend if engine == "onnxruntime" else TensorRtBackend
    return backend_type(settings, engine, format_gpu_name(name, capability))


def _choose_engine(requested: str | None, capability: int) -> str:
    errors = []
    for engine in [requested] if requested else ENGINES:
        if (error := find_engine_error(engine, capability)) is None:
            return engine
        errors.append(error)
    raise MaskrtError("; ".join(errors))
