"""Triton kernels for the elementwise work of the blocks and the decoder, and the check that admits them."""
