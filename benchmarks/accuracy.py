"""Score the default model with `carq eval` on sequences of DAVIS, MOT and KITTI-MOTS.

CARQ_DATASETS=DATA python benchmarks/accuracy.py [OPTION...]    (such as --fast or --model RUN)
"""

import json
import subprocess
import sys

DAVIS_SEQUENCES = (
    "blackswan,bmx-trees,camel,car-roundabout,dance-twirl,drift-chicane,horsejump-high,kite-surf,"
    "libby,scooter-black"
)
SEQUENCES_BY_DATASET = {
    "kitti-mots": "0002,0014,0017",
    "mot15": "TUD-Stadtmitte,MOT16-11",
    "davis": DAVIS_SEQUENCES,
}
PRINTED_SCORES = "J&F", "HOTA", "DetA", "AssA", "IDS"


def run_carq_json(*arguments: object) -> dict:
    """Run `carq` with `arguments` and --json, and return the parsed output."""
    command = [sys.executable, "-m", "carq_cli", *map(str, arguments), "--json"]
    return json.loads(subprocess.check_output(command))


def round_scores(scores: dict) -> dict[str, float]:
    """Return the `PRINTED_SCORES` among `scores`, rounded to one decimal."""
    return {key: round(scores[key], 1) for key in PRINTED_SCORES if key in scores}


if __name__ == "__main__":
    for name, sequences in SEQUENCES_BY_DATASET.items():
        report = run_carq_json("eval", "--dataset", name, "--sequences", sequences, *sys.argv[1:])
        print(name, round_scores(report), flush=True)
        for subset_name, scores in (report["per_class"] | report["per_sequence"]).items():
            print("   ", subset_name, round_scores(scores))
