"""Running a build's tasks on Ray. Texts are sent with the tasks, and results are written to shared storage."""

import dataclasses
import logging
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from colbert_pyserini.config import EncoderSettings
from colbert_pyserini.distributed.session import connect_to_ray, list_worker_nodes, should_use_gpus
from colbert_pyserini.encoder import load_encoder
from colbert_pyserini.errors import ColBERTError, InputError, SetupError
from colbert_pyserini.indexing.plan import Plan
from colbert_pyserini.indexing.worker import TASKS_PER_GPU, ProgressCallback, Task, Worker
from colbert_pyserini.indexing.workspace import Workspace
from colbert_pyserini.utils.cpu import THREADS_VARIABLE

log = logging.getLogger(__name__)

_MAX_TASK_RETRIES = 2
_TASKS_PER_CPU_WORKER = 2  # The second is queued, so that the worker is never idle.
_TASK_TIMEOUT_SECONDS = 10.0
_START_TIMEOUT_SECONDS = 300


class BuildWorker:
    """A Ray actor. It loads the encoder in its first task, so that a failure reaches the driver as that task's."""

    def __init__(self, workspace: Workspace, plan: Plan, settings: EncoderSettings) -> None:
        self._workspace, self._plan, self._settings, self._lock = workspace, plan, settings, threading.Lock()
        self._worker: Worker | None = None

    def run_task(self, task: Task) -> Exception | None:
        """Run `task`. An error that a retry would not fix is returned, because Ray retries after any that is raised."""
        try:
            with self._lock:
                self._worker = self._worker or self._create_worker(needs_encoder=task.vectors is None)
            self._worker.run_task(task, lambda _: None)
        except (ColBERTError, OSError) as error:
            return error
        return None

    def _create_worker(self, needs_encoder: bool) -> Worker:
        if not self._workspace.has_plan():
            raise SetupError(
                f"A Ray worker cannot access {self._workspace.path}. Build the index on storage that every node has "
                "at the same path."
            )
        encoding = self._plan.encoding
        # On a GPU, auto means fp16 but lets the encoder fall back to another precision.
        precision = "auto" if encoding.precision == "fp16" else encoding.precision
        settings = dataclasses.replace(self._settings, precision=precision)
        encoder = load_encoder(None, settings, encoding) if needs_encoder else None
        return Worker(self._workspace, self._plan, settings, encoder)


@dataclasses.dataclass
class _PendingTask:
    task: Task
    attempt_count: int = 0
    deadline: float = 0
    """When an idle worker may run it too. The timeout doubles, or a large cluster would write one result 100 times."""


class RayRunner:
    """A `Runner` with one worker per GPU, or otherwise per node. Ray restarts a dead worker and resends its tasks.

    Results do not depend on the worker, so an idle worker duplicates any task that is past its deadline. That one
    rule covers workers that are slow, hung, never scheduled or abandoned.
    """

    def __init__(self, ray: Any, device: str) -> None:
        if device not in ("auto", "cpu", "cuda"):
            raise InputError(f"Ray assigns the GPUs, so device must be auto, cpu or cuda; got {device!r}.")
        self._ray, self.device = ray, "cuda" if should_use_gpus(ray, device) else "cpu"
        if self.device == "cuda":
            gpu_options = {"num_gpus": 1, "num_cpus": 0, "max_concurrency": TASKS_PER_GPU}
            self._actor_options = [gpu_options for _ in list_worker_nodes(ray, "GPU")]
        else:
            self._actor_options = [_get_cpu_worker_options(node) for node in list_worker_nodes(ray, "CPU")]
        if not self._actor_options:
            raise SetupError(f"The Ray cluster has no {self.device} to encode on. Start its workers first.")

    def __call__(self, worker: Worker, tasks: Iterable[Task], advance: ProgressCallback) -> None:
        """Run `tasks` on new actors that have the plan and workspace of `worker`."""
        actor_class = self._ray.remote(max_restarts=-1, max_task_retries=_MAX_TASK_RETRIES)(BuildWorker)
        # With device=auto, a worker may fall back from a faulty GPU.
        settings = worker.settings if self.device == "cuda" else dataclasses.replace(worker.settings, device="cpu")
        arguments = worker.workspace, worker.plan, settings
        actors = [actor_class.options(**options).remote(*arguments) for options in self._actor_options]
        try:
            self._schedule_tasks(iter(tasks), actors, advance)
        finally:
            for actor in actors:
                self._ray.kill(actor)

    def _schedule_tasks(self, new_tasks: Iterator[Task], actors: list[Any], advance: ProgressCallback) -> None:
        calls_by_actor: dict[Any, dict[Any, str]] = {actor: {} for actor in actors}  # Object reference to task name.
        pending_tasks: dict[str, _PendingTask] = {}
        max_calls = TASKS_PER_GPU if self.device == "cuda" else _TASKS_PER_CPU_WORKER
        ready_references = [actor.__ray_ready__.remote() for actor in actors]
        start_deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while True:
            for actor, calls in [*calls_by_actor.items()] * max_calls:
                if len(calls) < max_calls and (pending := _choose_task(new_tasks, pending_tasks, is_idle=not calls)):
                    calls[actor.run_task.options(retry_exceptions=True).remote(pending.task)] = pending.task.name
                    pending.deadline = time.monotonic() + _TASK_TIMEOUT_SECONDS * 2**pending.attempt_count
                    pending.attempt_count += 1
            if not pending_tasks:
                return
            if time.monotonic() > start_deadline and not self._ray.wait(ready_references, timeout=0)[0]:
                raise SetupError(
                    f"Ray started no {self.device} worker within {_START_TIMEOUT_SECONDS} s: other jobs may be using "
                    "the cluster's resources (see `ray status`). The same command resumes."
                )
            actor_of = {reference: actor for actor, calls in calls_by_actor.items() for reference in calls}
            for reference in self._ray.wait(list(actor_of), timeout=_TASK_TIMEOUT_SECONDS / 4)[0]:
                try:
                    if task_error := self._ray.get(reference):
                        raise task_error
                except self._ray.exceptions.RayError as error:
                    log.warning("A Ray worker keeps failing, and gets no more tasks: %s", error)
                    for name in pending_tasks.keys() & calls_by_actor.pop(actor_of[reference]).values():
                        pending_tasks[name].deadline = 0
                    if not calls_by_actor:
                        raise SetupError("Every Ray worker keeps failing. The same command resumes.") from error
                else:
                    if finished := pending_tasks.pop(calls_by_actor[actor_of[reference]].pop(reference), None):
                        advance(len(finished.task.docids))


@contextmanager
def open_ray_runner(address: bool | str, device: str) -> Iterator[RayRunner]:
    """Connect to the Ray cluster at `address`, and yield a runner for its workers."""
    with connect_to_ray(address) as ray:
        yield RayRunner(ray, device.strip().lower())


def _get_cpu_worker_options(node: dict[str, Any]) -> dict[str, Any]:
    """Return the actor options for `node`'s worker, which has a thread for each of its CPUs but reserves none of them.

    A worker that reserved them all would never be scheduled while another job had one.
    """
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    thread_count = str(max(1, int(node["Resources"]["CPU"])))
    return {
        "num_cpus": 0,
        "runtime_env": {"env_vars": {THREADS_VARIABLE: thread_count, "OMP_NUM_THREADS": thread_count}},
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=True),
    }


def _choose_task(
    new_tasks: Iterator[Task], pending_tasks: dict[str, _PendingTask], is_idle: bool
) -> _PendingTask | None:
    """Return the next new task. If there is none, an idle worker gets one that is past its deadline."""
    if task := next(new_tasks, None):
        return pending_tasks.setdefault(task.name, _PendingTask(task))
    now = time.monotonic()
    return next((pending for pending in pending_tasks.values() if is_idle and pending.deadline < now), None)
