"""Megatron-LM's arguments and functions, on which Pai and MindSpeed both build."""
