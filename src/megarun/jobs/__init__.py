"""Whole jobs on a checkpoint or a loaded model, with a module or package for each command."""
