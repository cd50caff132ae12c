"""Decides what each step computes, with no PyTorch."""
