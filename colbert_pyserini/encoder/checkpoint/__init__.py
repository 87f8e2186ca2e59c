"""Locate, read and cache a Stanford, PyLate or sentence-transformers checkpoint.

`source`, `settings` and `cache` do not import torch, so a warm start needs only those. The other modules do.
"""
