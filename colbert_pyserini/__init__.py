"""ColBERT for Pyserini. `__init__.pyi` lists the public names, each of which is imported on first use."""

import os

import lazy_loader

# These libraries read the variables when they are first imported, which Pyserini may do before this package does.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
