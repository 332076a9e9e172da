"""The search for the fastest strategy under a memory budget."""
