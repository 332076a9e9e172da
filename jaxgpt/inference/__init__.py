"""Scoring, generation and evaluation tasks."""
