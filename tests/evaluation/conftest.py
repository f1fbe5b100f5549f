"""The fixture that runs `carq eval`."""

import json

import pytest


@pytest.fixture
def carq_eval(carq, monkeypatch, tmp_path):
    """Return a function that runs `carq eval` in `tmp_path` and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CARQ_DATASETS", raising=False)

    def run_eval(*arguments, status=0):
        result = carq("eval", *arguments)
        assert result.status == status, result.err
        result.json = result.out.startswith("{") and json.loads(result.out)
        return result

    return run_eval
