"""Reads the results of `carq segment`, and runs it in a subprocess with injected faults."""

import json
import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path


def read_annotations_json(directory):
    return json.loads(Path(directory, "annotations.json").read_text())


def read_result_files(directory):
    """Return the bytes of each file in `directory` by relative path, except hidden ones."""
    names = (path.relative_to(directory) for path in Path(directory).rglob("*") if path.is_file())
    return {
        name.as_posix(): (directory / name).read_bytes() for name in names if str(name)[0] != "."
    }


def run_in_subprocess(args, **faults):
    """Run `carq segment` with `args` and `faults`, and return the exit status.

    Subprocesses are forked from one server, so PyTorch is imported once.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["carq_cli.stream.annotator", "carq_cli.batch", "carq_cli.cli"])
    child = context.Process(target=_run_with_faults, args=(list(map(str, args)),), kwargs=faults)
    child.start()
    child.join()
    return child.exitcode


def _run_with_faults(
    args, signal_number=signal.SIGKILL, event_count=None, events=("frame",), max_file_bytes=None
):
    """Run the command, and send `signal_number` after `event_count` of the `events`.

    An event is "frame" or a Python audit event. `max_file_bytes` limits file sizes.
    """
    from carq_cli.cli import main
    from carq_cli.segmenters.queries import runner
    from carq_cli.stream import journal

    def count_event(event, _):
        nonlocal event_count
        if event_count is not None and event in events:
            event_count -= 1
            if event_count == 0:
                os.kill(os.getpid(), signal_number)

    annotate_group = runner.QueryRunner.annotate_group
    runner.QueryRunner.annotate_group = lambda *step_args: (
        annotate_group(*step_args),
        sys.audit("frame"),
    )[0]
    journal.COMMIT_SECONDS = 0
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    sys.argv = ["carq", "segment", "--quiet", *args]
    sys.addaudithook(count_event)
    main()
