"""The encoder in int8 or int16, on custom Numba kernels.

provider.py     what the kernels support, and the probe for crashes
plan.py         the formats: the list of ops, the tiles, and the ranges of the integers
writer.py       quantizing a network into a plan and a weights file
gemm.py         the integer matrix product, in each CPU's instructions
vector_math.py  the SIMD float arithmetic between the products
ops.py          what each op computes
scheduler.py    how threads divide the ops
backend.py      from token sequences to vectors
"""
