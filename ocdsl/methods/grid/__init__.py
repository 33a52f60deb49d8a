"""Methods that solve a partial differential equation on a grid of a few states."""
