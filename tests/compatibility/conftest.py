import os
import shutil
import tarfile
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def released_files(tmp_path_factory):
    """The directory of files that make_fixtures.py wrote with carq 0.2.0."""
    directory = tmp_path_factory.mktemp("made-by-0.2.0")
    with tarfile.open(Path(__file__).with_name("made-by-0.2.0.tar.xz"), "r|xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


def copy_or_link(source, destination):
    """Hard-link tensor files, which are large, and which carq never modifies in place."""
    (os.link if source.endswith(".safetensors") else shutil.copy)(source, destination)


@pytest.fixture(autouse=True)
def copy_released_files(released_files, tmp_path, monkeypatch):
    """Run each test in its own copy of `released_files`."""
    shutil.copytree(released_files, tmp_path, copy_function=copy_or_link, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
