"""Saves written by NeMo: `.nemo` archives, Lightning runs, and NeMo 2 folders."""
