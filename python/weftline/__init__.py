"""Collectives for CPUs and accelerators that never hang, and name the cause when they fail."""

from weftline._native import __version__

__all__ = ["__version__"]
