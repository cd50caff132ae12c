"""Timing a model against what its hardware allows."""
