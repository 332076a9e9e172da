"""Compiling ahead of the hardware, profiles, the cost model and the search."""
