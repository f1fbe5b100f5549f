"""Write runs.zip. Run it with carq 0.1.0 on the path: its files are what the tests must open.

python -P tests/training/released/make.py
"""

import json
import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parents[1]))

import torch  # noqa: E402
from training_helpers import tiny, write_videos  # noqa: E402

from carq_cli.checkpoints.load import load_network  # noqa: E402
from carq_cli.checkpoints.store import save_checkpoint  # noqa: E402
from carq_cli.training.loop import train  # noqa: E402
from carq_cli.training.recipe import resolve  # noqa: E402


@torch.no_grad()
def answers(folder: str) -> list:
    """The class logits of five queries, at the second of two frames."""
    network, memory = load_network(folder), None
    for image in torch.arange(2 * 3 * 64 * 64.0).view(2, 1, 3, 64, 64) % 251:
        frame = network.encode(image)
        queries, memory = network.step(frame, memory or network.start(frame))
    return network.classifier(queries)[0, :5].tolist()


with TemporaryDirectory() as scratch:
    os.chdir(scratch)
    write_videos(Path("data"))
    data = {"task": "vis", "dataset": "data/videos.json"}
    # Heads of zeros compress to nothing.
    blank = load_network("coco").requires_grad_(False)
    blank.set_stuff([])
    blank.stuff_head = None
    for x in [*blank.mask_head.state_dict().values(), *blank.trunk.components.parameters()]:
        x.zero_()
    blank.trunk.ranges.zero_()
    blank.trunk.means.zero_()
    save_checkpoint(blank, Path("blank.safetensors"))
    tuned = {"model": "blank.safetensors", "parts": ["classifier"], "steps": 2}
    recipes = {
        "paper": tiny(**data, steps=2, network={"grid": [2, 2]}),
        "adapter": tiny(**data, steps=1, network={"grid": [2, 2], "adapter": True}),
        "tuned": resolve(data | tuned | {"sampling": {"pool": 1, "sizes": [64]}}),
    }
    for name, recipe in recipes.items():
        train(recipe, Path(name), "cpu", quiet=True)
        Path(name, "loss.png").unlink()
    expected = {name: answers(name) for name in ("paper", "tuned")}
    longer = tiny(**data, steps=4, network={"grid": [2, 2]})
    expected["losses at step 4"] = train(longer, Path("longer"), "cpu", quiet=True)["losses"]
    shutil.rmtree("longer")
    Path("expected.json").write_text(json.dumps(expected))
    shutil.make_archive(str(HERE / "runs"), "zip")
