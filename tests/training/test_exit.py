"""What `carq train` prints as its process exits."""

import json
import signal
import subprocess
import sys

import pytest
from training_helpers import TINY_RECIPE_FIELDS


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot handle SIGTERM")
def test_a_terminated_run_reports_no_leaks(tmp_path):
    recipe = TINY_RECIPE_FIELDS | {"steps": 100_000, "check_every": 1, "patience": 0, "workers": 1}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    arguments = "-m carq_cli train --task vis --dataset synthetic --config recipe.json -o run"
    command = [sys.executable, *arguments.split()]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("step 2 ") for line in process.stderr)
        process.terminate()
        messages = process.stderr.read()
    assert process.returncode == 128 + signal.SIGTERM
    assert "leaked" not in messages and "Traceback" not in messages
