"""Decides what each step computes. Plain Python, with no PyTorch."""
