"""Compiles CUDA source with g++, and runs its kernels in a subprocess under sanitizers."""

import atexit
import functools
import hashlib
import re
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from support.fake_cupy.arrays import get_owner, ndarray
from support.fake_cupy.memory import Allocation, find_allocation
from support.fake_cupy.streams import CudaError, counters, find_stream, get_current_stream

USE_SANITIZERS = True  # a test on large inputs may disable them, for an optimised build
C_TYPES = {
    "u8": np.uint8,
    "u32": np.uint32,
    "u64": np.uint64,
    "i64": np.int64,
    "int": np.int32,
    "float": np.float32,
    "double": np.float64,
}
_SANITIZER_FLAGS = "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"
_STRUCTS_WITH_POINTERS = "Frame", "MaskBuffer", "Options"
_SHIM = Path(__file__).with_name("host_cuda.h")
_BUILD_DIRECTORY = Path(__file__).parents[3] / "build" / "host-kernels"


class Parameter(NamedTuple):
    type_name: str
    is_pointer: bool
    is_written: bool


class Region(NamedTuple):
    allocation: Allocation
    start: int
    stop: int
    is_written: bool


@functools.cache
def parse_signatures(source):
    return {
        name: [
            Parameter(type_name, bool(star), bool(star and not const))
            for const, type_name, star in re.findall(r"(const )?(\w+)(\*?)\s+\w+", parameters)
        ]
        for name, parameters in re.findall(r"__global__ void (\w+)\((.*?)\)", source, re.DOTALL)
    }


def find_barrier_users(source):
    """The top-level functions and structs that reach a barrier, directly or through others.

    The match is textual. A kernel that it misses aborts at its first barrier.
    """
    names = {"__syncthreads", "__shfl_xor_sync"}
    for definition in re.split(r"\n(?=\w)", re.sub("//.*", "", source)):
        # C++ declares before use, so one pass in source order finds indirect users too.
        if not names.isdisjoint(re.findall(r"\w+", definition)):
            names.add(re.search(r"(?<=struct )\w+|\w+(?=\()", definition)[0])
    return names


@functools.cache
def _start_server(source, options, use_sanitizers):
    barrier_users = find_barrier_users(source)
    launchers = ", ".join(
        f"host::run_grid<{name}, {int(name in barrier_users)}>" for name in parse_signatures(source)
    )
    main = f"int main() {{ return host::serve_launches({{{launchers}}}); }}"
    program = f"{_SHIM.read_text()}\n{source}\n{main}\n"
    flags = ("-O1", "-g1", *_SANITIZER_FLAGS) if use_sanitizers else ("-O2",)
    command = ["g++", *options, *flags, "-x", "c++", "-"]
    executable = _BUILD_DIRECTORY / hashlib.sha256(f"{command}{program}".encode()).hexdigest()[:16]
    with FileLock(executable.with_suffix(".lock")):  # test workers share one build
        if not executable.exists():
            partial = executable.with_suffix(".partial")
            subprocess.run([*command, "-o", partial], input=program, text=True, check=True)
            partial.rename(executable)
    process = subprocess.Popen(
        [executable],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pipesize=1 << 20,  # fewer context switches for large arrays
        env={"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"},
    )
    atexit.register(process.communicate)
    return process


class RawKernel:
    def __init__(self, code, name, options=()):
        self.code = code
        self.name = name
        self.options = options

    def __call__(self, grid, block, arguments):
        assert f"-DBLOCK={block[0]}" in self.options
        assert min(grid) >= 1 and (*grid, 1)[1] <= 65535
        counters["kernel_launches"] += 1
        parameters = parse_signatures(self.code)[self.name]
        # Scalars and addresses are fixed now, as they are in a captured graph.
        values = [self._bind(*pair) for pair in zip(arguments, parameters, strict=True)]
        regions = [value for value in values if isinstance(value, Region)]
        stream = get_current_stream()
        stream.enqueue(
            lambda stamp: self._execute(stamp, grid, values),
            [region.allocation for region in regions],
            [region.allocation for region in regions if region.is_written],
        )

    def _bind(self, value, parameter):
        if parameter.is_pointer and isinstance(value, np.uint64):
            pinned = find_allocation(int(value))
            if not (pinned and pinned.is_pinned):
                raise CudaError(f"{self.name} was given the address of pageable memory")
            start = int(value) - pinned.address
            return Region(pinned, start, len(pinned.bytes), parameter.is_written)
        assert isinstance(value, ndarray if parameter.is_pointer else np.generic), type(value)
        expected_dtype = C_TYPES.get(parameter.type_name, np.uint8)  # structs are passed as bytes
        assert value.dtype == expected_dtype and value.flags.c_contiguous, (self.name, parameter)
        if not parameter.is_pointer:
            return value.tobytes()
        allocation = get_owner(value).allocation
        start = value.data.ptr - allocation.address if value.size else 0
        return Region(allocation, start, start + value.nbytes, parameter.is_written)

    def _execute(self, stamp, grid, values):
        signatures = parse_signatures(self.code)
        values, pointers = _follow_pointers(stamp[0], values, signatures[self.name])
        header = list(signatures).index(self.name), *(*grid, 1)[:2], len(values)
        message = [struct.pack("4q", *header)]
        outputs = []
        for value in values:
            is_written = isinstance(value, Region) and value.is_written
            data = value.allocation.access(stamp, *value[1:]) if type(value) is Region else value
            message += [struct.pack("2q", len(data), is_written), data]
            outputs += [data] * is_written
        message.append(struct.pack(f"{1 + len(pointers)}q", len(pointers) // 4, *pointers))
        process = _start_server(self.code, self.options, USE_SANITIZERS)
        process.stdin.writelines(message)
        process.stdin.flush()
        for output in outputs:
            process.stdout.readinto(output)
        if not process.stdout.read(1):
            _start_server.cache_clear()
            raise CudaError(f"the kernel {self.name} crashed; its report is on stderr")


def _follow_pointers(stream_pointer, values, parameters):
    """Add the allocations that struct arguments point to, and list where those pointers are."""
    values = list(values)
    pointers = []
    for index, parameter in enumerate(parameters):
        if parameter.type_name not in _STRUCTS_WITH_POINTERS:
            continue
        allocation, start, stop, _ = values[index]
        for field, address in enumerate(allocation.bytes[start:stop].view(np.uint64).tolist()):
            if address >> 32 and (target := find_allocation(address)):
                is_written = parameter.type_name == "MaskBuffer"
                find_stream(stream_pointer).check_access([target], [target] * is_written)
                pointers += index, 8 * field, len(values), address - target.address
                values.append(Region(target, 0, len(target.bytes), is_written))
    return values, pointers
