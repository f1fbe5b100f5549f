"""Runs a batch on a Ray cluster whose machines share the inputs and the output directory."""

import logging
import socket
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from carq_cli.batch.inputs import BatchItem
from carq_cli.batch.job import Job, Outcome
from carq_cli.batch.worker import Worker
from carq_cli.errors import CarqError, UsageError
from carq_cli.media.pipe import is_pipe

CPUS_PER_WORKER = 4
"""Applies if the cluster has no GPU."""
MAX_ATTEMPTS = 3
LOCK_TIMEOUT_SECONDS = 120
"""A shared file system is slow to release the lock of a machine that has failed."""


def run_on_cluster(
    job: Job, items: Sequence[BatchItem], address: str
) -> Generator[Outcome, None, None]:
    """Run `job` on `items` on the Ray cluster at `address`, and yield outcomes as they finish."""
    if address in ("", "local"):
        raise UsageError("--ray takes the address of a running cluster, or auto")
    if any(is_pipe(item.input) for item in items):
        raise UsageError("--ray cannot share a pipe with other machines")
    try:
        import ray
    except ImportError as error:
        raise UsageError("--ray needs Ray: install carq's `ray` extra") from error
    needs_init = not ray.is_initialized()
    try:
        if needs_init:
            head = urlsplit(address if "//" in address else f"//{address}")
            if head.port:  # Ray itself would try a wrong address for minutes
                socket.create_connection((head.hostname, head.port), timeout=10).close()
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise CarqError(f"--ray {address}: cannot join the cluster: {error}") from error
    try:
        yield from _dispatch_items(job, items)
    finally:
        if needs_init:
            ray.shutdown()


class _Actor:
    def __init__(self, job: Job, threads: int | None) -> None:
        self._worker = Worker(job, threads=threads, lock_timeout=LOCK_TIMEOUT_SECONDS)

    def process_item(self, item: BatchItem | None) -> Outcome | None:
        """Annotate `item`. A call with None only confirms that the actor has started."""
        return None if item is None else self._worker.process_item(item)


def plan_workers(nodes: Sequence[dict[str, float]], device: str) -> tuple[int, dict[str, Any]]:
    """Return how many workers fit on the cluster, and the Ray resource options of each.

    `nodes` holds each node's resources. GPUs are used unless `device` is `cpu`.
    """
    if device != "cpu" and (gpu_count := sum(int(node.get("GPU", 0)) for node in nodes)):
        return gpu_count, {"num_gpus": 1}
    cpu_counts = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if not cpu_counts:
        raise CarqError("--ray: the cluster has no workers")
    reservation = min(CPUS_PER_WORKER, *cpu_counts)
    return sum(count // reservation for count in cpu_counts), {"num_cpus": reservation}


def _dispatch_items(job: Job, items: Sequence[BatchItem]) -> Iterator[Outcome]:
    """Submit each of `items` to an idle actor, retry it if the actor dies, and yield outcomes.

    Ray's own retries would bind an item to its lost actor, which never restarts while the other
    actors hold every remaining core.
    """
    import ray

    model = Path(job.settings.model)
    if job.settings.model != "coco" and model.exists():
        job = replace(job, settings=replace(job.settings, model=str(model.absolute())))
    if labels := job.settings.labels:
        job = replace(job, settings=replace(job.settings, labels=str(Path(labels).absolute())))
    if examples := job.settings.examples:
        job = replace(job, settings=replace(job.settings, examples=str(Path(examples).absolute())))
    worker_count, reservation = plan_workers(
        [node["Resources"] for node in ray.nodes() if node["Alive"]], job.device
    )
    actor_class: Any = ray.remote(_Actor).options(**reservation)
    queue, remaining_count = deque(items), len(items)
    failure_counts: Counter[BatchItem | None] = Counter()
    idle_actors: list[Any] = []
    calls: dict[Any, tuple[Any, BatchItem | None]] = {}

    def submit_item(actor: Any, item: BatchItem | None) -> None:
        """Send `item` to `actor` with absolute paths, and track the call. None is a probe."""
        absolute_item = item and BatchItem(item.input.absolute(), item.output.absolute())
        calls[actor.process_item.remote(absolute_item)] = actor, item

    def start_actor() -> None:
        """Create a Ray actor, with a probe call that completes once it has started."""
        submit_item(actor_class.remote(job, reservation.get("num_cpus")), None)

    for _ in range(min(worker_count, remaining_count)):
        start_actor()
    while remaining_count:
        while idle_actors and queue:
            submit_item(idle_actors.pop(), queue.popleft())
        (ready,), _ = ray.wait(list(calls))
        actor, item = calls.pop(ready)
        try:
            outcome = ray.get(ready)
            idle_actors.append(actor)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            ray.kill(actor)
            start_actor()
            failure_counts[item] += 1
            if item is None and failure_counts[None] >= MAX_ATTEMPTS * worker_count:
                cause = str(error).strip().splitlines()[-1]
                raise CarqError(f"--ray: workers fail to start: {cause}") from error
            if item is not None and failure_counts[item] < MAX_ATTEMPTS:
                queue.appendleft(item)
                continue
            reason = f"its worker was lost {MAX_ATTEMPTS} times"
            outcome = item and Outcome(item.input, "failed", error=f"{item.input}: {reason}")
        if item and outcome:
            remaining_count -= 1
            yield replace(outcome, input=item.input)
