"""Kernels as Python objects, and their launches."""
