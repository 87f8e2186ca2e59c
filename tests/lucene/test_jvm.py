"""The JVM's effects on its host process. Each test starts a new process."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import os, sys
from colbert_pyserini.errors import ColBERTError
from colbert_pyserini.lucene import LuceneIndex, update_index
from colbert_pyserini.records import Passage

def count_hits(_=None):
    return len(LuceneIndex(sys.argv[1]).search("ka0", 5)[0])
"""
LIBRARY_CHECKS = {
    "jvm": "assert count_hits() == 5",
    "torch": "import torch; assert (torch.ones(200, 200) @ torch.ones(200, 200))[0, 0] == 200",
    "faiss": "import faiss, numpy; assert faiss.knn(*[numpy.eye(64, dtype='f')] * 2, 1)[1][7] == 7",
    "numba": "import numba; assert numba.njit(lambda number: number + 1)(1) == 2",
}


@pytest.fixture
def run_program(tmp_path, index_directory):
    """Run code with no compiler on the PATH and a home directory that cannot be written, even by root."""

    def run(code):
        (tmp_path / "program.py").write_text(PRELUDE + textwrap.dedent(code))
        variables = {**os.environ, "PATH": "", "HOME": os.devnull}
        command = [sys.executable, "program.py", index_directory]
        result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=300)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.splitlines()

    return run


@pytest.mark.parametrize("order", [list(LIBRARY_CHECKS), list(reversed(LIBRARY_CHECKS))], ids=" ".join)
def test_native_libraries_load_in_either_order(run_program, order):
    lazy = "assert 'jnius' not in sys.modules"
    assert run_program("\n".join([lazy, *(LIBRARY_CHECKS[name] for name in order * 2), "print('done')"])) == ["done"]


def test_workers_can_be_spawned_but_not_forked(run_program):
    spawned, forked = run_program("""
        import multiprocessing
        if __name__ == "__main__":
            count_hits()
            for method in ("spawn", "fork"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    try:
                        print(pool.apply(count_hits))
                    except ColBERTError as error:
                        print(error)
    """)
    assert spawned == "5"
    assert 'get_context("spawn")' in forked


def test_full_disk_and_sigint_raise_python_exceptions(run_program):
    assert run_program("""
        import resource, signal, time
        def make_passages(count):
            return (Passage(os.urandom(8).hex(), os.urandom(40).hex()) for _ in range(count))

        base = update_index("index", None, add=make_passages(400))
        base = update_index("index", base, add=make_passages(400))
        before = sorted(os.listdir("index"))
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        for change in ({"add": make_passages(2000)}, {"compact": True}):
            try:
                update_index("index", base, **change)
            except OSError as error:
                print(error.strerror, sorted(os.listdir("index")) == before, LuceneIndex("index").num_docs)
        try:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(60)
        except KeyboardInterrupt:
            print("interrupted")
    """) == ["File too large True 800", "File too large True 800", "interrupted"]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has a priority for each thread")
def test_jit_priority_is_lowered_only_for_a_small_index(run_program):
    assert run_program("""
        from pathlib import Path
        from colbert_pyserini.lucene import index

        def get_priorities():
            threads = Path("/proc/self/task").iterdir()
            return {(thread / "comm").read_text()[:2]: os.getpriority(os.PRIO_PROCESS, int(thread.name))
                    for thread in threads}

        default = os.nice(0)
        for index.SMALL_INDEX_DOC_COUNT, expected in ((100, default), (10_000, 19)):
            count_hits()
            print((get_priorities()["C2"], get_priorities()["C1"], os.nice(0)) == (expected, default, default))
    """) == ["True", "True"]
