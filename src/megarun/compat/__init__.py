"""Stand-ins for the tools that megarun replaces, under their own names, flags and defaults.

The public modules are `nemo_generate`, `megatron_gpt_eval`, `triton_deploy`, `pai_predict` and
`mindspeed`. Each only translates. docs/migrating.md lists where they differ from their originals.
"""
