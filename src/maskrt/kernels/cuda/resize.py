import numpy as np

from maskrt.kernels.cuda.batch import pack_frame
from maskrt.kernels.cuda.launch import count_blocks, launch_kernel
from maskrt.kernels.device import Array, get_cuda_device
from maskrt.kernels.resize import ResizePlan


def resize_image(image: Array, plan: ResizePlan, out: Array) -> None:
    device = get_cuda_device()
    image = device.upload(image)
    resize_frames(device.upload(np.frombuffer(pack_frame(image, plan), np.uint8)), out[None])


def resize_frames(frames: Array, out: Array) -> None:
    grid = count_blocks(out.shape[2] * out.shape[3]), len(out)
    launch_kernel("resize", "resize_frames", grid, frames, out, *out.shape[1:])
