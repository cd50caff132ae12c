"""Behind `megatron_gpt_eval`."""
