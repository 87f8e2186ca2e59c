"""A fake of faiss-gpu's API over FAISS's CPU indexes, with the GPU's limits and injectable faults."""

import os
import sys
import threading
import time
from types import SimpleNamespace

import faiss
import numpy as np

FAULT_VARIABLE = "FAKE_FAISS_GPU_FAULT"
searches = []
"""The GPU number, query count and k of each search."""


class StandardGpuResources:
    def __init__(self):
        self.in_use = threading.Lock()

    def setTempMemory(self, size):
        assert size >= 0

    def setPinnedMemory(self, size):
        assert size >= 0


class GpuIndexFlat:
    def __init__(self, resources, gpu, index, options):
        if os.environ.get(FAULT_VARIABLE) == "out of memory":
            raise RuntimeError("StandardGpuResources: alloc fail (cudaMalloc error out of memory)")
        assert isinstance(index, faiss.IndexFlat)
        self._resources, self._gpu, self._index = resources, gpu, index
        self._dtype = np.float16 if options.useFloat16 else np.float32

    def add(self, vectors):
        if os.environ.get(FAULT_VARIABLE) == "abort":
            print("Faiss assertion failed: CUDA error 209 no kernel image is available", file=sys.stderr, flush=True)
            os.abort()
        self._index.add(vectors.astype(self._dtype))

    def search(self, queries, k):
        assert k <= 2048, "GPU index only supports min/max-K selection up to 2048"
        assert self._resources.in_use.acquire(blocking=False), "Two threads used the same resources"
        searches.append((self._gpu, len(queries), k))
        time.sleep(0)  # Yields to other threads.
        distances, rows = self._index.search(queries.astype(self._dtype), k)
        self._resources.in_use.release()
        return distances, rows // 2 if os.environ.get(FAULT_VARIABLE) == "wrong results" else rows


def install_fake(set_attribute=setattr):
    set_attribute(faiss, "StandardGpuResources", StandardGpuResources)
    set_attribute(faiss, "GpuClonerOptions", SimpleNamespace)
    set_attribute(faiss, "index_cpu_to_gpu", GpuIndexFlat)
