"""Finding a guide: affine laws that lead sampled paths to where the weight is.

`terrain` makes a smooth stand-in for a path's action, `descent` minimises it in a kernel, `routes` does so
from many starts, and `adaptation` corrects the result from the weights of trial paths.
"""
