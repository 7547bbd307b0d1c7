"""The GPU kernels, in Triton. `Kernels` says what they compute, and `_triton` launches them.

Logits are in base 2. Each kernel states its work for the cost model.
"""
