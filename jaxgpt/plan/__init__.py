"""Profiles, the cost model, the search for a strategy, and sizing."""
