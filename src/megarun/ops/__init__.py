"""The operations that a model is made of: defined in PyTorch, tuned for CPUs and for GPUs.

In the tuned versions the weight's shape fixes the order of every sum, and the batch never does.
"""
