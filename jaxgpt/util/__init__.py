"""Small helpers that know nothing of training: paths, JSON files, progress and terminal output."""
