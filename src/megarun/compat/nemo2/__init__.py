"""Behind `nemo_generate` and `triton_deploy`."""
