"""Real Ray nodes, on loopback."""

import itertools
import json
import signal
import subprocess
import sys
import time

import lifecycle
import pytest
from clusters import describe_process, find_actors, is_loopback
from lifecycle import INITIAL
from msgspec.structs import replace

from colbert_pyserini import build_index, recompress_index
from colbert_pyserini.config import EncoderSettings
from colbert_pyserini.distributed import build_runner
from colbert_pyserini.distributed.session import connect_to_ray
from colbert_pyserini.errors import InvalidIndexError, SetupError
from colbert_pyserini.indexing.plan import Plan
from colbert_pyserini.indexing.spool import Spool
from colbert_pyserini.indexing.worker import Task, Worker
from colbert_pyserini.indexing.workspace import Workspace
from colbert_pyserini.store.manifest import read_manifest

ray = pytest.importorskip("ray")
psutil = pytest.importorskip("psutil")  # A dependency of Ray.
pytestmark = pytest.mark.usefixtures("ray_token")


def test_local_ray_listens_on_loopback_and_has_no_api_server(tmp_path, tiny_checkpoint, tiny_encoder):
    """That server is what would probe cloud metadata. In a new process, Ray also starts after the JVM."""
    (tmp_path / "c.jsonl").write_text("\n".join(json.dumps({"id": docid, "contents": text}) for docid, text in INITIAL))
    options = ["--input", tmp_path / "c.jsonl", "--encoder", tiny_checkpoint, "--device", "cpu", "--precision", "fp32"]
    command = [sys.executable, "-m", "colbert_pyserini", "index", "--ray", "--index", tmp_path / "ray", *options]
    commands, addresses = set(), set()
    with subprocess.Popen(command) as driver:
        while driver.poll() is None:
            for process in psutil.Process(driver.pid).children(recursive=True):
                line, listen_addresses = describe_process(process)
                commands.add(line)
                addresses.update(listen_addresses)
            time.sleep(0.3)
    assert driver.returncode == 0
    assert addresses and all(map(is_loopback, addresses))
    assert any("raylet" in line for line in commands) and not any("dashboard.py" in line for line in commands)
    build_index(INITIAL, tmp_path / "local", encoder=tiny_encoder)
    assert lifecycle.read_segment_checksums(tmp_path / "ray") == lifecycle.read_segment_checksums(tmp_path / "local")


class TestTwoNodes:
    def test_build_survives_a_dead_and_a_hung_worker(self, cluster, small_index, tmp_path, tiny_encoder, monkeypatch):
        """One is killed while the sample is encoded, and one is suspended permanently while the remainder is."""
        monkeypatch.setattr(build_runner, "_TASK_TIMEOUT_SECONDS", 0.5)
        read_counter, read, signalled = itertools.count(), Spool.read_texts, []

        def read_and_send_signal(spool, rows):
            signal_number = {1: signal.SIGKILL, 5: signal.SIGSTOP}.get(next(read_counter))
            deadline = time.monotonic() + 120
            while signal_number and time.monotonic() < deadline:
                if workers := find_actors(cluster.list_all_nodes(), "BuildWorker"):
                    signalled.append(max(workers, key=psutil.Process.create_time))
                    signalled[-1].send_signal(signal_number)
                    break
                time.sleep(0.05)
            return read(spool, rows)

        monkeypatch.setattr(Spool, "read_texts", read_and_send_signal)
        try:
            build_index(INITIAL, tmp_path / "ray", encoder=tiny_encoder, device="cpu", ray=cluster.address)
        finally:
            for process in filter(psutil.Process.is_running, signalled):
                process.kill()
        assert len(signalled) == 2
        assert lifecycle.read_segment_checksums(tmp_path / "ray") == lifecycle.read_segment_checksums(small_index)
        assert lifecycle.read_state(tmp_path / "ray", tiny_encoder) == lifecycle.read_state(small_index, tiny_encoder)

    def test_recompress_of_stored_vectors_equals_a_local_one(self, cluster, tmp_path, tiny_encoder, small_chunks):
        build_index(INITIAL, tmp_path / "local", encoder=tiny_encoder, code_bytes=0, bm25=False)
        recompress_index(
            lifecycle.copy_index(tmp_path / "local", tmp_path / "ray"), code_bytes=8, pool_factor=2, ray=cluster.address
        )
        assert not recompress_index(tmp_path / "local", code_bytes=8, pool_factor=2).uncompressed_vectors
        assert lifecycle.read_segment_checksums(tmp_path / "ray") == lifecycle.read_segment_checksums(
            tmp_path / "local"
        )

    def test_build_runs_while_another_job_reserves_the_cpus(self, cluster, small_index, tmp_path, tiny_encoder):
        with connect_to_ray(cluster.address):
            reservation = ray.util.placement_group([{"CPU": 1}] * 2)
            try:
                assert reservation.wait(60)
                build_index(INITIAL, tmp_path / "ray", encoder=tiny_encoder, device="cpu", ray=cluster.address)
            finally:
                ray.util.remove_placement_group(reservation)
        assert lifecycle.read_segment_checksums(tmp_path / "ray") == lifecycle.read_segment_checksums(small_index)

    def test_build_fails_if_no_worker_is_scheduled_in_time(self, cluster, tmp_path, tiny_encoder, monkeypatch):
        monkeypatch.setattr(build_runner, "_START_TIMEOUT_SECONDS", 0)
        monkeypatch.setattr(build_runner, "_get_cpu_worker_options", lambda node: {"num_gpus": 1})
        with pytest.raises(SetupError, match=r"started no cpu worker.*ray status"):
            build_index(INITIAL, tmp_path / "ray", encoder=tiny_encoder, device="cpu", ray=cluster.address)

    def test_runner_reports_unshared_storage_another_checkpoint_and_a_failing_task(
        self, cluster, small_index, tmp_path
    ):
        encoding = replace(read_manifest(small_index).encoding, fingerprint="of other weights")
        worker = Worker(Workspace(tmp_path / "work"), Plan("", encoding, None, 1, None), EncoderSettings(device="cpu"))
        tasks = [Task("one", ["d1"], ["sky"], None, False)]
        with connect_to_ray(cluster.address):
            runner = build_runner.RayRunner(ray, "auto")
            with pytest.raises(SetupError, match="cannot access"):
                runner(worker, tasks, print)
            worker.workspace.path.mkdir()
            worker.workspace.start_or_resume(worker.plan, is_precision_auto=False, overwrite=False)
            with pytest.raises(InvalidIndexError, match="not the one"):
                runner(worker, tasks, print)
            with pytest.raises(SetupError, match="keeps failing"):
                runner(worker, [Task("two", ["d1"], [], [None], False)], print)
            with pytest.raises(SetupError, match="no cuda"):
                build_runner.RayRunner(ray, "cuda")
        assert not worker.workspace.has_results()
