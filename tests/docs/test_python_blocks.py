"""Run every Python block in the README and the manual, with the input files that it names."""

import re
from pathlib import Path
from textwrap import dedent

import av
import numpy as np
import pytest

from carq_cli import formats
from carq_cli.annotations import Category, Frame, Track, Video
from carq_cli.mask import Mask

ROOT = Path(__file__).parents[2]
WIDTH, HEIGHT = 576, 432
CODE_BLOCK = re.compile(r"^ *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
BLOCKS = {
    f"{page.name}-{number}": dedent(code)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    for number, code in enumerate(CODE_BLOCK.findall(page.read_text(encoding="utf-8")), 1)
}


def write_video(path, frame_count):
    """Repeat a frame of the example clip that shows a person."""
    with av.open(ROOT / "examples/clip.mp4") as container:
        pixels = list(container.decode(video=0))[18].to_ndarray(format="rgb24")
    path.parent.mkdir(exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast"})
        stream.width, stream.height = WIDTH, HEIGHT
        for _ in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def write_result(name, frame_indices):
    """Write carq-out/`name`, with tracks 1 to 5 in the frames at `frame_indices`."""
    source = Path("videos", f"{name}.mp4").resolve()
    write_video(source, frame_indices[-1] + 1)
    columns = np.zeros((HEIGHT, WIDTH), int)
    columns[300:, :500] = np.arange(500) // 100 + 1
    masks = {track_id: Mask.from_array(columns == track_id) for track_id in range(1, 6)}
    tracks = {track_id: Track(track_id, 1) for track_id in masks}
    frames = [Frame(index, masks) for index in frame_indices]
    video = Video(name, WIDTH, HEIGHT, [Category(1, "person")], tracks, frames, source)
    formats.write("coco-video", video, Path("carq-out", name))


def write_kitti_mots():
    """Write sequence 0002 with one car, and the same rows as predictions in kept/."""
    # A 4×6 rectangle in a frame of 24×32 pixels.
    rows = "".join(f"{index} 1001 1 24 32 c14d0000000000ma0\n" for index in range(3))
    for directory in (Path("data/kitti-mots/instances_txt"), Path("kept")):
        directory.mkdir(parents=True)
        (directory / "0002.txt").write_text(rows)


def test_blocks_are_found():
    assert len(BLOCKS) >= 5


@pytest.mark.parametrize("name", BLOCKS)
def test_block_runs(name, carq, toy_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code, namespace = BLOCKS[name], {"__name__": "__main__"}
    if "walk.mp4" in code:
        write_video(Path("walk.mp4"), 2)
    if "carq-out" in code:
        write_result("walk", [11, 12])
        write_result("run", [0, 1])
    if "kitti-mots" in code:
        write_kitti_mots()
    if "step.onnx" in code:
        onnxruntime = pytest.importorskip("onnxruntime")
        run = carq("export", toy_model, "--to", "onnx", "--frame", "160x96", "-o", "step.onnx")
        assert run.status == 0
        images = np.zeros((2, 1, 3, 96, 160), np.float32)
        namespace |= {"onnxruntime": onnxruntime, "np": np, "images": images}

    exec(compile(code, name, "exec"), namespace)

    assert capsys.readouterr().out or "print(" not in code
    assert Path("dataset/data.yaml").exists() or '"dataset"' not in code
