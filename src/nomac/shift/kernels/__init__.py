"""Compiled kernels of the shift target."""
