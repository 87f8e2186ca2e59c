"""`ray=True`, in a subprocess: it starts a Ray on loopback, and ends it."""

import subprocess
import sys

import pytest

pytest.importorskip("ray")

PROGRAM = """
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import ray
from clusters import describe_process, is_loopback

from colbert_pyserini import ColBERTSearcher
from colbert_pyserini.errors import ClusterError

local = ColBERTSearcher(sys.argv[1], exhaustive=True)
query = local.vectors("d1")
with ThreadPoolExecutor(1) as thread:  # Ray must outlive it.
    first = thread.submit(ColBERTSearcher, sys.argv[1], exhaustive=True, ray=True).result()
second = ColBERTSearcher(sys.argv[1], exhaustive=True, ray=True)
first.close()
assert second.search(query) == local.search(query)
(window,), (expected,) = second.get_token_vectors("d1"), local.get_token_vectors("d1")
assert (window.vectors == query).all() and (window.token_ids == expected.token_ids).all()
commands, listening = zip(*map(describe_process, [psutil.Process(), *psutil.Process().children(recursive=True)]))
assert any(listening) and all(is_loopback(address) for addresses in listening for address in addresses)
assert not any("dashboard.py" in line for line in commands[1:])

ray.shutdown()
try:
    second.search(query)
except ClusterError:
    second.close()
    print("Ray runs:", ray.is_initialized())
"""


def test_local_ray_runs_while_an_index_needs_it_and_never_restarts_itself(index, ray_token, request):
    tests = request.config.rootpath / "tests"
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM, index], cwd=tests, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0 and "Ray runs: False" in process.stdout, process.stderr
