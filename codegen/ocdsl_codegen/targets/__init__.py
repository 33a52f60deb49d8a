"""The back ends. Each only translates a kernel, and decides how its lanes are laid out."""
