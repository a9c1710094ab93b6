"""The cards that kernels must fit."""

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}  # the most that one block may have
CUDA_SHARED_KIB = {75: 64} | SHARED_KIB  # Triton does not serve sm_75
