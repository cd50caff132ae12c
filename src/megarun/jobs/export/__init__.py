"""Writes a checkpoint in another format. Hugging Face's is the usual one."""

from megarun.jobs.export.huggingface import export_checkpoint
from megarun.jobs.export.tokenizer import tokenizer_files

__all__ = ["export_checkpoint", "tokenizer_files"]
