"""Encode text as ColBERT token vectors.

loader.py       `load_encoder`, which the other layers call
colbert.py      `ColBERTEncoder`: a tokenizer and a back end
checkpoint/     locating, reading and caching a checkpoint
tokenizer.py    text to token sequences, with `sequences.py` and `windows.py`
architectures/  a known transformer as NumPy arrays, from which the fast back ends are built
backends/       the implementations of the model, and the fallback chain that selects one
pairs.py        MaxSim between queries and texts that are in no index
"""

from colbert_pyserini.encoder.colbert import DEFAULT_CHECKPOINT, ColBERTEncoder, EncodedPassages
from colbert_pyserini.encoder.loader import load_encoder

__all__ = ["DEFAULT_CHECKPOINT", "ColBERTEncoder", "EncodedPassages", "load_encoder"]
