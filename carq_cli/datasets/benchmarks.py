"""The table of public benchmarks: each one's reader, directory layout and download source."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from carq_cli.datasets import cityscapes, davis, mots, vipseg, youtube_vis
from carq_cli.datasets.dataset import Dataset

SPLITS = ("val", "train", "test")


class BenchmarkLayout(NamedTuple):
    """How to read one benchmark, and what to tell a user who does not have it."""

    read_split: Callable[[Path, str, Collection[str]], Dataset | None]
    """Takes the root directory, the split and the sequence names (empty for all).
    Returns None if the split is not in the directory."""
    expected_files: str
    """A template with the fields `split` and `valid`, which spells "val" as "valid"."""
    download_source: str
    splits: Sequence[str] = SPLITS
    preparation_step: str = ""
    """What to do after the download, as a template like `expected_files`."""
    remark: str = ""

    def list_instructions(self, split: str, directory: Path) -> list[str]:
        """Return the lines that tell a user how to put `split` into `directory`."""
        fields = {"split": split, "valid": "valid" if split == "val" else split}
        steps = [
            f"Download it from {self.download_source}",
            self.preparation_step.format(**fields),
            f"Put these in {directory}: {self.expected_files.format(**fields)}",
            "Run this command again. For another directory, give --root or set $CARQ_DATASETS",
        ]
        numbered = [f"  {number}. {step}" for number, step in enumerate(filter(None, steps), 1)]
        alternative = "To try carq without a download, give `--dataset synthetic`."
        return [*numbered, *filter(None, [self.remark]), alternative]


_YOUTUBE_VIS_URL = "https://youtube-vos.org/dataset/vis"
_MOT_CHALLENGE_FILES = "{split}/<sequence>/ with img1/, seqinfo.ini and gt/gt.txt"
BENCHMARK_LAYOUTS = {
    "ovis": BenchmarkLayout(
        youtube_vis.read_dataset,
        "annotations_{valid}.json and {valid}/<video>/*.jpg",
        "https://songbai.site/ovis",
        remark="OVIS's validation labels may be withheld: annotations_valid.json has none. If the "
        "download has annotations_valid_withgt.json, add that file to get scores. Otherwise, "
        "`carq eval` writes a submission for OVIS's server, and `--split train` gives scores.",
    ),
    "ytvis2019": BenchmarkLayout(
        youtube_vis.read_dataset,
        "{valid}.json and {valid}/JPEGImages/<video>/*.jpg",
        _YOUTUBE_VIS_URL,
    ),
    "ytvis2021": BenchmarkLayout(
        youtube_vis.read_dataset,
        "{valid}/instances.json and {valid}/JPEGImages/<video>/*.jpg",
        _YOUTUBE_VIS_URL,
    ),
    "cityscapes-vps": BenchmarkLayout(
        cityscapes.read_dataset,
        "panoptic_gt_{split}_city_vps.json and {split}/ with img/, panoptic_video/ and, except "
        "for train, img_all/",
        "https://github.com/mcahny/vps, and the val/ directories of leftImg8bit_sequence and "
        "gtFine from https://www.cityscapes-dataset.com",
        preparation_step="In that repository's prepare_data/, run fetch_city_images.py, "
        "merge_datasets.py, create_panoptic_labels.py and create_panoptic_video_labels.py in this "
        "order, each with `--mode {split}`",
    ),
    "vipseg": BenchmarkLayout(
        vipseg.read_dataset,
        "{split}.txt, imgs/<video>/*.jpg and panomasks/<video>/*.png, or VIPSeg_720P/ with "
        "panoptic_gt_VIPSeg_{split}.json, images/ and panomasksRGB/",
        "https://github.com/VIPSeg-Dataset/VIPSeg-Dataset",
    ),
    "kitti-mots": BenchmarkLayout(
        mots.read_kitti,
        "instances_txt/<sequence>.txt and training/image_02/<sequence>/*.png (testing/ for test)",
        "https://www.vision.rwth-aachen.de/page/mots, and its frames from KITTI's tracking "
        "benchmark, https://www.cvlibs.net/datasets/kitti/eval_tracking.php",
    ),
    "mots20": BenchmarkLayout(
        mots.read_mots20,
        _MOT_CHALLENGE_FILES,
        "https://motchallenge.net/data/MOTS",
        ("train", "test"),
    ),
    "mot15": BenchmarkLayout(
        mots.read_mot15,
        _MOT_CHALLENGE_FILES,
        "https://motchallenge.net/data/MOT15",
        ("train", "test"),
    ),
    "davis": BenchmarkLayout(
        davis.read_dataset,
        "ImageSets/2017/{split}.txt, JPEGImages/480p/<sequence>/*.jpg and "
        "Annotations_unsupervised/480p/<sequence>/*.png (with --first-frame, Annotations/)",
        "https://davischallenge.org/davis2017/code.html",
    ),
}
