"""Provides FFmpeg and Chromium to the tests, without root and without changing the system.

A program that is missing from PATH is unpacked into the Python environment, with a launcher script.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

PROGRAMS_DIRECTORY = Path(sys.prefix, "test-programs")
LAUNCHER_DIRECTORY = PROGRAMS_DIRECTORY / "bin"
MACOS_CHROME = Path("/Applications/Google Chrome.app/Contents/MacOS/Google Chrome")


def run_command(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def write_launcher(name, executable, **environment):
    if not Path(executable).is_file():
        raise FileNotFoundError(f"{executable} does not exist")
    assignments = [f"{key}={value}" for key, value in environment.items()]
    LAUNCHER_DIRECTORY.mkdir(parents=True, exist_ok=True)
    launcher = LAUNCHER_DIRECTORY / name
    launcher.write_text(f'#!/bin/sh\nexec env {shlex.join([*assignments, str(executable)])} "$@"\n')
    launcher.chmod(0o755)


def unpack_debian_packages(*packages):
    """Unpack `packages` and their missing dependencies. Return the root and the library path."""
    root = PROGRAMS_DIRECTORY / packages[0]
    root.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as apt_directory:
        for name in "lists", "archives":
            Path(apt_directory, name, "partial").mkdir(parents=True)
        options = [
            f"Dir::State::Lists={apt_directory}/lists",
            f"Dir::Cache={apt_directory}",
            "Debug::NoLocking=true",
        ]
        apt_get = ["apt-get", "-qq", *(f"--option={option}" for option in options)]
        run_command(*apt_get, "update")
        run_command(*apt_get, "install", "--download-only", "--no-install-recommends", *packages)
        for archive in Path(apt_directory, "archives").glob("*.deb"):
            run_command("dpkg-deb", "--extract", archive, root)
    library_directories = sorted({str(path.parent) for path in root.rglob("lib*.so*")})
    return root, ":".join(library_directories)


def install_ffmpeg():
    if shutil.which("apt-get"):
        root, library_path = unpack_debian_packages("ffmpeg")
        for name in "ffprobe", "ffmpeg":
            write_launcher(name, root / "usr/bin" / name, LD_LIBRARY_PATH=library_path)
    else:
        run_command("brew", "install", "ffmpeg")


def install_chromium():
    if installed := shutil.which("google-chrome") or shutil.which(MACOS_CHROME):
        write_launcher("chromium", installed)
    elif is_debian():  # Ubuntu's package only installs a snap.
        root, library_path = unpack_debian_packages("chromium", "fonts-dejavu-core")
        font_config = root / "fonts.conf"
        font_config.write_text(
            '<fontconfig><dir>/usr/share/fonts</dir><dir prefix="relative">usr/share/fonts</dir>'
            '<cachedir prefix="xdg">fontconfig</cachedir></fontconfig>'
        )
        executable = root / "usr/lib/chromium/chromium"
        write_launcher(
            "chromium", executable, LD_LIBRARY_PATH=library_path, FONTCONFIG_FILE=font_config
        )
    else:
        from playwright.sync_api import sync_playwright

        run_command(sys.executable, "-m", "playwright", "install", "--no-shell", "chromium")
        with sync_playwright() as playwright:
            write_launcher("chromium", playwright.chromium.executable_path)


def is_debian():
    return sys.platform == "linux" and platform.freedesktop_os_release()["ID"] == "debian"


def provide_programs(report):
    """Put both programs on PATH. A failure is reported, and fails only the tests that need one."""
    os.environ["PATH"] += f"{os.pathsep}{LAUNCHER_DIRECTORY}"
    for names, install in [
        (["ffmpeg"], install_ffmpeg),
        (["chromium", "chromium-browser"], install_chromium),
    ]:
        if not any(map(shutil.which, names)):
            report(f"{names[0]} is not on PATH; installing it for the tests")
            try:
                install()
            except (OSError, subprocess.CalledProcessError) as error:
                report(f"cannot install {names[0]} ({error}); install it and add it to PATH")
