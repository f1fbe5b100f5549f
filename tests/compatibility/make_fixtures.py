"""Write made-by-0.2.0.tar.xz: one of each thing that carq 0.2.0 stores, and what it must open as.

This script runs against a checkout of 0.2.0, so its imports use that release's module names:

    PYTHONPATH=CHECKOUT:CHECKOUT/tests python tests/compatibility/make_fixtures.py
"""

import io
import json
import shutil
import tarfile
import time
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import av
import numpy as np
from carq_cli.formats.receipt import source_key
from footage import CAR, DOG, PERSON, STATELESS, scene, stroll, toy_network, write_clip
from training_helpers import TINY, write_videos

from carq_cli import editing
from carq_cli.batch import segment
from carq_cli.checkpoints.load import load_network
from carq_cli.checkpoints.store import save_checkpoint
from carq_cli.cli import app
from carq_cli.mask import Mask
from carq_cli.prompts import Prompt
from carq_cli.stream.driver import COMMIT_SECONDS
from carq_cli.training.trainer import Trainer

ARCHIVE = Path(__file__).resolve().with_name("made-by-0.2.0.tar.xz")
EXPORT_FORMATS = ("coco-video", "coco", "panoptic", "cvat", "cvat-video", "mots", "yolo", "davis")
COMMON_RECIPE = {"task": "vis", "steps": 4, "batch": 2, "save_seconds": 0, "validate_every": 0}
RECIPES = {
    "clips": TINY | {"dataset": "data/videos.json", "model": "small"},
    "frames": {
        "dataset": "data/videos.json",
        "model": "models/compressible.safetensors",
        "keep_classes": True,
        "parts": ["classifier"],
        "hold_back": 0,
        "network": {"size": 64},
        "sampling": {"pool": 6},  # One per labelled frame, since later releases use them all.
    },
    "propagation": {
        "dataset": "results/walk",
        "model": "models/toy.safetensors",
        "objective": "propagation",
        "network": {"propagator": {"dim": 8, "blocks": 1}},
        "sampling": {"reach": 4},
    },
}


def run_carq(command):
    assert not app(command.split(), standalone_mode=False)


def write_image():
    with av.open(ARCHIVE.parents[2] / "examples/clip.mp4") as container:
        list(container.decode(video=0))[10].to_image().resize((224, 126)).save("still.png")


def write_inputs():
    write_clip("walk.mp4", stroll(12), rate=25)
    # The dog leaves and the person is occluded before the interruption, and a cut follows it.
    frames = [
        scene(
            [(PERSON, 5 + 5 * t, 30, 14, 30), (CAR, 45, 25, 30, 44), (DOG, 120 + 6 * t, 70, 16, 16)]
        )
        for t in range(20)
    ]
    write_clip("occlusion.mp4", frames + [scene([(PERSON, 20, 10, 20, 40)], seed=5)] * 10, rate=25)
    write_videos(Path("data"))
    write_image()
    Path("models").mkdir()
    save_checkpoint(toy_network(**STATELESS), Path("models/toy.safetensors"))


def write_results():
    options = "walk.mp4 --model models/toy.safetensors --precision fp32 --quiet"
    run_carq(f"segment {options} --task vps --format mots -o results")
    run_carq(f"segment {options} --no-preview -o edited")
    square = Mask.from_array(np.pad(np.ones((9, 9), bool), ((24, 63), (136, 15))))
    edits = {
        "rename": lambda video: editing.rename(video, 1, "camel"),
        "split": lambda video: editing.split(video, 2, 6),
        "add": lambda video: editing.add(video, "collar", Prompt(0, 4, mask=square), None),
        "delete": lambda video: editing.delete(editing.confirm(video, 1, 2), 1, 5, 7),
        "merge": lambda video: editing.merge(video, 2, 4),
    }
    shutil.copy("edited/walk/annotations.json", "expected/edit-0.json")
    for number, (label, edit) in enumerate(edits.items(), 1):
        with editing.Result("edited/walk") as result:
            result.apply(label, edit)
        shutil.copy("edited/walk/annotations.json", f"expected/edit-{number}.json")
    for _ in range(2):
        run_carq("edit edited/walk --undo")


def write_journal():
    def interrupt_after_commit(progress):
        if progress.done >= 11:
            if delays:
                raise KeyboardInterrupt
            delays.append(time.sleep(COMMIT_SECONDS))

    delays, options = [], {"model": "models/toy.safetensors", "task": "vps", "preview": False}
    with suppress(KeyboardInterrupt):
        segment("occlusion.mp4", "unfinished", on_progress=interrupt_after_commit, **options)
    segment("occlusion.mp4", "expected", **options)


def write_exports():
    for name in EXPORT_FORMATS:
        run_carq(f"export results/walk --to {name} --stride 4 -o exports/{name}")


def write_compressible_model():
    """Save the default model with constant heads. It detects, and each mask fills its window."""
    network = load_network("coco").requires_grad_(False)
    for head in (network.mask_head, network.stuff_head, network.propagator):
        for tensor in head.state_dict().values():
            tensor.zero_()
    network.mask_head.predict[-1].bias.fill_(5)
    for tensor in network.trunk.components.parameters():
        tensor.zero_()
        if tensor.ndim > 1:
            tensor.view(len(tensor), -1).fill_diagonal_(1)
    save_checkpoint(network, Path("models/compressible.safetensors"))


def write_runs():
    step = Trainer.step

    def interrupt_at_step_4(trainer, batch):
        if trainer.done == 3:
            raise KeyboardInterrupt
        return step(trainer, batch)

    for name, recipe in RECIPES.items():
        Path(f"{name}.json").write_text(json.dumps(recipe | COMMON_RECIPE))
        arguments = f"train --task vis --config {name}.json --quiet -o runs/{name}"
        run_carq(arguments)
        with patch.object(Trainer, "step", interrupt_at_step_4):
            assert app(f"{arguments}-unfinished".split(), standalone_mode=False) == 130
    for plot in Path("runs").rglob("loss.png"):
        plot.unlink()
    # Cached features hardly compress. A resumed run reads two of them, and recomputes the rest.
    for sample in Path("runs/frames-unfinished/.carq-cache").glob("*/[2-5].safetensors"):
        sample.unlink()


def write_dense_detector_checkpoint():
    """Fine-tune with a dense detector, whose weights are then made constant to compress."""
    recipe = RECIPES["frames"] | COMMON_RECIPE | {"parts": ["classifier", "finder"], "steps": 1}
    recipe["sampling"] = {"pool": 2}
    with TemporaryDirectory() as directory:
        Path(directory, "config.json").write_text(json.dumps(recipe))
        run_carq(f"train --task vis --config {directory}/config.json --quiet -o {directory}/run")
        network = load_network(f"{directory}/run").requires_grad_(False)
    for tensor in network.lessons[0].finder.parameters():
        tensor.zero_()
    network.lessons[0].finder.predict.bias[0] = -20
    save_checkpoint(network, Path("models/fine-tuned.safetensors"))


def write_predictions():
    cases = {
        "toy": ("models/toy.safetensors", "walk.mp4", 0.8),
        "propagation": ("runs/propagation", "walk.mp4", 0.8),
        "fine-tuned": ("models/fine-tuned.safetensors", "still.png", 0.1),
    }
    for name, (model, source, threshold) in cases.items():
        options = {"model": model, "threshold": threshold, "precision": "fp32", "preview": False}
        (outcome,) = segment(source, "predictions", overwrite=True, **options)
        assert outcome.classes, name
        shutil.copy(outcome.output / "annotations.json", f"expected/{name}.json")
    shutil.rmtree("predictions")


def write_archive(archive_path):
    """Archive the working directory at `archive_path`, with /data in place of its path."""
    source_hash = source_key(Path("results/walk/annotations.json")).encode()
    with tarfile.open(archive_path, "w:xz", preset=8) as archive:
        for path in sorted(path for path in Path().rglob("*") if path.is_file()):
            content = path.read_bytes()
            if path.suffix in (".json", ".yaml"):
                content = content.replace(bytes(Path.cwd()), b"/data")
            if path.suffix == ".carq":
                assert source_hash in content, path
                content = content.replace(source_hash, b"SOURCE_PATH_HASH")
            assert bytes(Path.cwd()) not in content, path
            entry = tarfile.TarInfo(path.as_posix())
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


if __name__ == "__main__":
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        Path("expected").mkdir()
        write_inputs()
        write_results()
        write_journal()
        write_exports()
        write_compressible_model()
        write_runs()
        write_dense_detector_checkpoint()
        write_predictions()
        write_archive(ARCHIVE)
