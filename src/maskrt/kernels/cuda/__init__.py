"""Hot loops in CUDA, and their launchers. Each has a same-signature counterpart in `cpu`."""
