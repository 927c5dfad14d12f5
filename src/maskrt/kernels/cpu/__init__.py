"""Hot loops in Numba. Each has a counterpart with the same signature in `cuda`."""
