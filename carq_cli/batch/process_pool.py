"""Runs a batch in several processes that share one GPU.

One video keeps a GPU mostly idle, because its tracker is sequential Python code. `multiprocessing`
is not used: its workers import the main module again, which would repeat a script that calls
`carq.segment`.
"""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from threading import Event, Lock, Thread, local
from typing import IO

from carq_cli.batch.inputs import BatchItem
from carq_cli.batch.job import MAIN_FORMAT, Job, Outcome, Progress
from carq_cli.batch.output_directory import find_result_directory, list_candidate_paths
from carq_cli.batch.worker import Worker
from carq_cli.errors import CarqError, WarningCallback
from carq_cli.media.pipe import is_pipe

CORES_PER_PROCESS = 2
MAX_PROCESS_COUNT = 8
BYTES_PER_PROCESS = 4 << 30
"""The free memory that each process needs, on the GPU and on the host."""
PROGRESS_INTERVAL_SECONDS = 0.2
_THREAD_LIMITS = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"], str(CORES_PER_PROCESS)
)
# Ctrl+C reaches every process of the terminal, and only the parent handles it.
_CHILD_PROGRAM = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "from carq_cli.batch.process_pool import serve_parent; serve_parent()"
)

Message = Progress | str | Outcome | Exception
"""What a process reports about an item. A string is a warning, and the last two end the item."""


def select_process_count(job: Job, items: Sequence[BatchItem]) -> int:
    """Return how many of `items` to annotate at once. It is 1 unless `job` runs on CUDA."""
    settings = job.settings
    if (
        job.device in ("cpu", "mps")
        # SAM and large inputs keep a GPU busy, and may need all of its memory.
        or (settings.has_prompts or settings.has_examples or settings.refine or settings.size)
        or len(items) == 1
        or any(is_pipe(item.input) for item in items)
        or (item_count := sum(job.overwrite or not _is_annotated(x) for x in items)) < 2
    ):
        return 1
    # These imports are slow, and a finished batch needs none of them.
    import psutil
    import torch

    from carq_cli.checkpoints.detectors import is_detector
    from carq_cli.devices import select_device

    device = select_device(job.device)
    if device.type != "cuda" or is_detector(settings.model):
        return 1
    index = device.index or 0
    free_bytes = min(torch.cuda.mem_get_info(index)[0], psutil.virtual_memory().available)
    core_count = len(psutil.Process().cpu_affinity())
    limits = core_count // CORES_PER_PROCESS, free_bytes // BYTES_PER_PROCESS
    return max(1, min(item_count, MAX_PROCESS_COUNT, *limits))


def _is_annotated(item: BatchItem) -> bool:
    """Return whether `item` already has annotations. An unreadable result counts as none."""
    with suppress(CarqError, OSError):
        directory = find_result_directory(item.output, item.input)
        return directory.is_claimed and directory.has_format(MAIN_FORMAT)
    return False


def run_in_processes(
    job: Job,
    items: Sequence[BatchItem],
    process_count: int,
    on_progress: Callable[[Progress], None] | None,
    on_warning: WarningCallback | None,
) -> Generator[Outcome, None, None]:
    """Run `job` on `items` in `process_count` processes, and yield the outcomes in order.

    The callbacks are also called item by item, on this thread. Closing the generator kills the
    processes, whose inputs can then be resumed.
    """
    pool, executor = _ProcessPool(job), ThreadPoolExecutor(process_count)
    try:
        tasks, last_tasks = [], dict[str, _Task]()
        for item in items:
            name = str(list_candidate_paths(item.output, item.input)[0]).casefold()
            tasks.append(task := _Task(item))
            executor.submit(pool.run_task, task, last_tasks.get(name))
            last_tasks[name] = task
        for task in tasks:
            while not isinstance(message := task.messages.get(), Outcome):
                if isinstance(message, Exception):
                    raise message
                if isinstance(message, Progress) and on_progress:
                    on_progress(message)
                elif isinstance(message, str) and on_warning:
                    on_warning(message)
            yield message
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        pool.kill_processes()
        executor.shutdown()


class _Task:
    """An item, and the messages about it that the caller has yet to receive."""

    def __init__(self, item: BatchItem) -> None:
        self.item, self.messages = item, SimpleQueue[Message]()
        self.has_directory = Event()
        """Set once the item has claimed its result directory, or has ended."""


class _ProcessPool:
    """One process running `job` for each thread that calls `run_task`."""

    def __init__(self, job: Job) -> None:
        self._job, self._thread_state, self._lock = job, local(), Lock()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._is_closed = False

    def run_task(self, task: _Task, same_name_task: _Task | None) -> None:
        """Run `task` in this thread's process. A process that dies fails only that task.

        `same_name_task` is an earlier one, which has first claim to the result directory's name.
        """
        try:
            process = self._get_process()
            assert process.stdin and process.stdout
            if same_name_task:
                same_name_task.has_directory.wait()
            try:
                _send_message(process.stdin, (self._job, task.item))
                while isinstance(message := pickle.load(process.stdout), Progress | str):
                    task.messages.put(message)
                    if isinstance(message, Progress):
                        task.has_directory.set()
            except (OSError, EOFError, pickle.UnpicklingError):
                process.kill()
                error = f"{task.item.input}: its process ended with status {process.wait()}"
                message = Outcome(task.item.input, "failed", error=error)
            task.messages.put(message)
        except Exception as error:
            task.messages.put(error)
        finally:
            task.has_directory.set()

    def _get_process(self) -> subprocess.Popen[bytes]:
        """Return this thread's process, which is started if it is not running."""
        process = getattr(self._thread_state, "process", None)
        with self._lock:
            if self._is_closed:
                raise CarqError("the batch was stopped")
            if process is None or process.poll() is not None:
                process = self._thread_state.process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _CHILD_PROGRAM],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    env=os.environ | _THREAD_LIMITS | {"PYTHONPATH": os.pathsep.join(sys.path)},
                )
                self._processes.append(process)
        return process

    def kill_processes(self) -> None:
        """Kill every process, wait for it, and start no more."""
        with self._lock:
            self._is_closed = True
        for process in self._processes:
            process.kill()
        for process in self._processes:
            with suppress(OSError), process:
                pass


def _send_message(pipe: IO[bytes], message: object) -> None:
    """Write the pickled `message` to `pipe`, and flush it."""
    pipe.write(pickle.dumps(message))
    pipe.flush()


def serve_parent() -> None:
    """Annotate each (job, item) read from stdin, and write its messages to stdout."""
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A library's print must not corrupt the messages.
    requests: SimpleQueue[tuple[Job, BatchItem]] = SimpleQueue()
    last_progress, last_time = None, 0.0

    def read_requests() -> None:
        """Queue the requests, and exit as soon as the parent has, even during an item."""
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(1)

    def send_progress(progress: Progress) -> None:
        """Send `progress` if it begins an input or a format, or if the last one is old."""
        nonlocal last_progress, last_time
        is_new_stage = last_progress != (progress.input, progress.writing)
        if is_new_stage or time.monotonic() - last_time >= PROGRESS_INTERVAL_SECONDS:
            last_progress, last_time = (progress.input, progress.writing), time.monotonic()
            _send_message(output, progress)

    Thread(target=read_requests, daemon=True).start()
    job, item = requests.get()
    worker = Worker(job, send_progress, lambda text: _send_message(output, text), CORES_PER_PROCESS)
    while True:
        try:
            _send_message(output, worker.process_item(item))
        except Exception as error:  # It affects every input, as a missing model does.
            _send_message(output, error)
        _, item = requests.get()
