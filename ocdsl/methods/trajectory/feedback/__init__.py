"""Closing the loop around `direct`: feedback along an optimum, a receding horizon, and a sweep of params."""
