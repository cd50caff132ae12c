"""Whole jobs on top of a checkpoint or a loaded model: batch, inspect, export, verify, bench."""
