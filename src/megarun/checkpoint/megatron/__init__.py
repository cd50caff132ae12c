"""Saves written by Megatron-LM, Megatron Core, Megatron-Bridge and their forks.

`saved_model` and `rank_files` undo the saved layout, `settings` finds what describes the model, and
`save` makes a `Checkpoint` of the two. NeMo uses them too. `arguments`, `sharded` and `torch_dist`
go the other way, for an export.
"""
