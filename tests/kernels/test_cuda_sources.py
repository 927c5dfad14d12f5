from pathlib import Path

import numpy as np
import pytest

from maskrt.kernels.cuda import launch
from support import fake_cupy
from support.fake_cupy.kernels import find_barrier_users

FILES = sorted(path.stem for path in Path(launch.__file__).parent.glob("*.cu"))


# Turing, Jetson Orin and Hopper.
@pytest.mark.parametrize("architecture", [75, 87, 90])
@pytest.mark.parametrize("file", FILES)
def test_compiles_with_nvrtc(file, architecture):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    source = launch.read_source(file)
    options = [o.encode() for o in (*launch.OPTIONS, f"--gpu-architecture=sm_{architecture}")]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, binary)
    assert all(f".text.{name}\0".encode() in binary for name in fake_cupy.parse_signatures(source))


def test_host_execution_detects_an_out_of_bounds_write(cuda_on_host, capfd):
    source = 'extern "C" __global__ void fill(int* out) { out[threadIdx.x] = 1; }'
    kernel = fake_cupy.RawKernel(source, "fill", launch.OPTIONS)
    block = (launch.BLOCK,)
    out = fake_cupy.zeros(launch.BLOCK, np.int32)
    kernel((1,), block, (out,))
    assert fake_cupy.asnumpy(out).all()
    with pytest.raises(RuntimeError, match="crashed"):
        kernel((1,), block, (out[1:],))
    assert "heap-buffer-overflow" in capfd.readouterr().err


def test_only_kernels_with_barriers_use_fibres():
    barrier_users = find_barrier_users(launch.read_source("spectral"))
    assert {"compute_eigenvectors", "run_kmeans"} <= barrier_users
    assert "compute_affinity" not in barrier_users


def test_undetected_barrier_aborts_the_kernel(cuda_on_host, monkeypatch, capfd):
    monkeypatch.setattr("support.fake_cupy.kernels.find_barrier_users", lambda source: set())
    monkeypatch.setattr("support.fake_cupy.kernels.USE_SANITIZERS", False)
    source = 'extern "C" __global__ void wait_all(int unused) { __syncthreads(); }'
    kernel = fake_cupy.RawKernel(source, "wait_all", launch.OPTIONS)
    with pytest.raises(RuntimeError, match="crashed"):
        kernel((1,), (launch.BLOCK,), (np.int32(0),))
    assert "classified as barrier-free" in capfd.readouterr().err
