"""Kill build, add, delete, compact, sync and recompress at random points, and fill the disk under them.

The index must then open as it was before or after, and the same command must give the results of a fault-free run.

    python tests/crash_recovery.py --kills 200
    python tests/crash_recovery.py --kills 0 --small-disk /mnt/small    # An empty tmpfs of a few MB
    python tests/crash_recovery.py --kills 0 --io-errors                # Fail each file system call once
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ["TOKENIZERS_PARALLELISM"] = "false"  # This process forks, so it starts no JVM, and no pool that it needs.

import lifecycle
from checkpoints import make_tiny_checkpoint
from io_faults import check_io_errors

from colbert_pyserini import ColBERTEncoder, build_index
from colbert_pyserini.lucene import make_analyzer

CHANGE_NAMES = ("build", "add", "delete", "compact", "sync", "recompress")
FORK = multiprocessing.get_context("fork")
reference: lifecycle.ReferenceRun
"""In the checking process."""


def open_encoder(root: Path) -> ColBERTEncoder:
    return ColBERTEncoder(root / "checkpoint", device="cpu", precision="fp32", threads=1)


def make_checkpoint(root: Path) -> None:
    make_tiny_checkpoint(root / "checkpoint")
    open_encoder(root)


def run_reference(root: Path) -> None:
    global reference
    reference = lifecycle.ReferenceRun(root, open_encoder(root))


def check_recovery(name: str, directory: Path) -> str:
    committed = reference.is_committed(name, directory)
    reference.assert_recovers(name, directory)
    return "after" if committed else "before"


def run_change(name: str, directory: Path, encoder: ColBERTEncoder, last_write: int | None, pipe) -> None:
    make_analyzer("en")
    writes, start_time = itertools.count(), time.perf_counter()
    pipe.send("started")
    with lifecycle.watch_writes(
        directory, lambda *_: next(writes) == last_write and os.kill(os.getpid(), signal.SIGKILL)
    ):
        lifecycle.CHANGES[name](directory, encoder)
    pipe.send((next(writes), time.perf_counter() - start_time))


def run_in_subprocess(
    name: str, root: Path, encoder: ColBERTEncoder, last_write: int | None = None, delay: float | None = None
) -> tuple[int, float] | None:
    """Run a change in a subprocess. Return its number of writes and its time, or None if it was killed."""
    directory, (receiver, sender) = lifecycle.copy_index(root / name, root / "interrupted"), FORK.Pipe()
    process = FORK.Process(target=run_change, args=(name, directory, encoder, last_write, sender))
    process.start()
    sender.close()
    receiver.recv()
    process.join(delay)
    process.kill()
    process.join()
    try:
        return receiver.recv()
    except EOFError:
        assert process.exitcode == -signal.SIGKILL, f"{name} failed without being killed"
        return None


def inject_kills(count: int, seed: int, root: Path, checker: ProcessPoolExecutor) -> Counter:
    """Kill changes: half at a random write by Python, and half at a random time, which also covers Lucene's."""
    rng, outcomes, encoder = random.Random(seed), Counter(), open_encoder(root)
    # Subprocesses inherit the kernels that this compiles.
    build_index(lifecycle.INITIAL, root / "warm-up", encoder=encoder, bm25=False)
    baselines = {name: run_in_subprocess(name, root, encoder) for name in CHANGE_NAMES}
    while (kill_count := outcomes.total()) < count:
        name = CHANGE_NAMES[(kill_count + seed) % len(CHANGE_NAMES)]
        writes, seconds = baselines[name]
        kill_point = {"last_write": rng.randrange(writes)} if rng.random() < 0.5 else {"delay": rng.random() * seconds}
        if run_in_subprocess(name, root, encoder, **kill_point) is None:
            outcomes["killed", name, checker.submit(check_recovery, name, root / "interrupted").result()] += 1
    return outcomes


def inject_full_disks(disk: Path) -> Counter:
    """Give each change more free space, 8 KB at a time, until it succeeds."""
    outcomes, directory, filler = Counter(), disk / "index", disk / "filler"
    for name in CHANGE_NAMES:
        for free_bytes in itertools.count(0, 8_192):
            reference.copy_index_before(name, directory)
            filler.write_bytes(bytes(shutil.disk_usage(disk).free - free_bytes))
            try:
                lifecycle.CHANGES[name](directory, reference.encoder)
                break
            except OSError as error:
                assert "No space left" in str(error) or "disk is full" in str(error), error
            finally:
                filler.unlink()
            outcomes["disk full", name, check_recovery(name, directory)] += 1
        assert reference.is_committed(name, directory)
    shutil.rmtree(directory)
    return outcomes


def inject_io_errors(root: Path) -> Counter:
    """Fail each file system call that Python makes in each change, one call site in each run."""
    outcomes, index = Counter(), root / "io-errors" / "index"
    index.parent.mkdir()
    for name, change in lifecycle.CHANGES.items():
        apply_change = functools.partial(change, index, reference.encoder)
        outcomes["I/O error", name, "either"] = check_io_errors(root / name, index, apply_change)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small-disk", type=Path)
    parser.add_argument("--io-errors", action="store_true")
    options = parser.parse_args()
    if (disk := options.small_disk) and (any(disk.iterdir()) or shutil.disk_usage(disk).total > 1 << 27):
        parser.error("--small-disk gets filled, so it must be empty and of at most 128 MB")
    with tempfile.TemporaryDirectory() as temp_directory, lifecycle.use_small_chunks():
        root, outcomes = Path(temp_directory), Counter()
        with ProcessPoolExecutor(1, FORK) as executor:
            executor.submit(make_checkpoint, root).result()
        with ProcessPoolExecutor(1, FORK) as checker:
            checker.submit(run_reference, root).result()
            if options.kills:
                outcomes += inject_kills(options.kills, options.seed, root, checker)
            if options.io_errors:
                outcomes += checker.submit(inject_io_errors, root).result()
            if disk:
                outcomes += checker.submit(inject_full_disks, disk.absolute()).result()
    for (fault, name, state), count in sorted(outcomes.items()):
        print(f"{fault:10}{name:10} opened as {state:7}{count:4}")
    print(f"All {outcomes.total()} recovered.")


if __name__ == "__main__":
    main()
