"""Saves written by Megatron-LM and Megatron Core."""
