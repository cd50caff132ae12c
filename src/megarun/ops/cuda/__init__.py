"""The operations as Triton kernels. No sum is split by the batch, and nothing is autotuned."""
