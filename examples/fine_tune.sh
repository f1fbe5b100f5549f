#!/usr/bin/env bash
# Fine-tune the default model on 48 frames of a new class, and score it before and after.
#
#   pip install scikit-image && examples/fine_tune.sh work
set -euo pipefail
work=${1:?usage: $0 DIRECTORY}

python "$(dirname "$0")/make_coins.py" "$work"
carq eval --dataset "$work/held-back"
carq train --task vis --dataset "$work/train" -o "$work/run"
carq eval --dataset "$work/held-back" --model "$work/run"
