"""Other systems' flags and files, translated at the edge."""
