import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from batch_helpers import read_result_files
from footage import generate_moving_frames, write_clip

from carq_cli.batch.cluster import plan_workers


@pytest.fixture
def cluster(monkeypatch):
    """Two nodes of one core each, on loopback."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback, on any system
    import ray
    from ray.cluster_utils import Cluster

    # The head's API server asks cloud metadata addresses where it is, even with usage stats off.
    monkeypatch.setattr(ray._private.node.Node, "start_api_server", lambda *_, **__: None)
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20}
    checks = {"health_check_period_ms": 500, "health_check_failure_threshold": 3}
    head = {"include_dashboard": False, "no_monitor": True, "_system_config": checks}
    cluster = Cluster(initialize_head=True, head_node_args=node | head)
    try:
        cluster.add_node(**node)
        yield cluster
    finally:
        cluster.shutdown()


def test_video_of_a_failed_worker_is_finished_by_another(cluster, segment, tmp_path):
    clips = [
        write_clip(tmp_path / f"{length}.mp4", generate_moving_frames(length))
        for length in (450, 451)
    ]
    output_directory = tmp_path / "out"
    with ThreadPoolExecutor() as pool:
        inputs = [*clips, tmp_path / "missing.mp4"]
        run = pool.submit(segment, inputs, output_directory, ray=cluster.address, overwrite=True)
        while len(list(output_directory.glob("*/.carq/journal.sqlite"))) < 2 and not run.done():
            time.sleep(0.02)
        cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)
        was_unfinished = not list(output_directory.glob("*/annotations.json"))
        outcomes = run.result()
    assert was_unfinished
    assert [outcome.status for outcome in outcomes] == ["done", "done", "failed"]
    for distributed, local in zip(outcomes, segment(clips, tmp_path / "alone"), strict=False):
        assert read_result_files(distributed.output) == read_result_files(local.output)


def test_closed_cluster_port_fails_immediately(carq, clip):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        run = carq(clip, "--ray", f"127.0.0.1:{closed_socket.getsockname()[1]}")
    assert run.status == 1 and "cannot join the cluster" in run.err


def test_one_worker_is_planned_per_gpu_or_cpu_group():
    nodes = [{"CPU": 16, "GPU": 2}, {"CPU": 6}, {}]
    assert plan_workers(nodes, "auto") == (2, {"num_gpus": 1})
    assert plan_workers(nodes, "cpu") == (5, {"num_cpus": 4})
    assert plan_workers([{"CPU": 2}, {"CPU": 5}], "auto") == (3, {"num_cpus": 2})
