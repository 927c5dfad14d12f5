from maskrt.kernels.cuda.launch import count_blocks, launch_kernel
from maskrt.kernels.device import Array


def combine_atoms(coefficients: Array, atoms: Array, shapes: Array) -> None:
    grid = count_blocks(atoms.shape[1]), len(shapes)
    launch_kernel("shapes", "combine_atoms", grid, coefficients, atoms, *atoms.shape, shapes)


def paste_shapes(
    shapes: Array, sampling: Array, windows: Array, offsets: Array, words: Array
) -> None:
    # Enough blocks for twice the average mask; threads loop over a larger one.
    grid = count_blocks(2 * len(words) // len(shapes)), len(shapes)
    targets = sampling, windows, offsets, words
    launch_kernel("shapes", "paste_shapes", grid, shapes, *shapes.shape[1:], *targets)
