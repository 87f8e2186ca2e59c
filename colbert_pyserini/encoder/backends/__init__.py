"""The implementations of a checkpoint's model, and the chain that selects one.

base.py      the two interfaces: a `BackendProvider` says what it supports and opens an `EncoderBackend`
fallback.py  the chain of providers, fastest first
gpu/         Triton kernels, or the torch module, on a GPU
quantized/   int8 and int16 kernels for the CPU
onnx/        fp32 graphs in ONNX Runtime
cpu.py       batching over CPU threads, and the torch reference
export.py    exporting a checkpoint for a CPU back end, checked with `accuracy.py`
"""
