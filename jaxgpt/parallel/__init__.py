"""Placements, meshes, strategies and pipelines. Knows nothing of GPTs."""
