"""Numba kernels. Weights stay in their saved type; activations and sums are fp32."""
