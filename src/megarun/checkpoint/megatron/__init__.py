"""Saves written by Megatron-LM, Megatron Core, Megatron-Bridge and their forks.

`sharded` and `ranks` undo the saved layout, giving a `SavedModel`. `spellings` brings settings into
Megatron Core's vocabulary. `assembly` makes a `Checkpoint` of the two. NeMo uses all of these.
"""
