"""The two sides of against_pytorch.py. Each is a process of its own, and may have its own Python."""
