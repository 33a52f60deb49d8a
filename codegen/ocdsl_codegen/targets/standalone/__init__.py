"""Source files that run with nothing of this package: routines, and the kernels that they launch."""
