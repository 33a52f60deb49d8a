"""Running kernels on an NVIDIA GPU. Only `driver.py` speaks to CuPy."""
