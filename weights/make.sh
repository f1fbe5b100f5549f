#!/usr/bin/env bash
# Make coco.safetensors. README.md describes the directories COCO and FOOTAGE.
# Run it again to resume.
#
#   pip install ".[mask2former,onnx]" && weights/make.sh COCO FOOTAGE WORK
set -euo pipefail
here=$(dirname "$0") coco=$1 footage=$2 work=$3
mkdir -p "$work"

python "$here/calibrate.py" "$coco/unlabelled" "$work/base.safetensors"
python "$here/label_things.py" "$work/base.safetensors" "$coco/unlabelled" "$work/things.jsonl"
python "$here/gather_things.py" "$coco" "$work/things.jsonl" "$work/things.json"
carq train --config "$here/masks.toml" --model "$work/base.safetensors" \
    --dataset "$work/things.json" --root "$coco" -o "$work/masks"

python "$here/label_stuff.py" "$coco" "$work/stuff-labels"
carq train --config "$here/stuff.toml" --model "$work/masks" \
    --dataset "$work/stuff-labels/train.json" --root "$coco" -o "$work/stuff"

python "$here/make_clips.py" "$coco" "$work/clips"
carq train --config "$here/propagation.toml" --model "$work/stuff" \
    --dataset "$work/clips" -o "$work/propagation"

python "$here/label_footage.py" "$work/propagation" "$footage" "$work/mixed"
python "$here/make_clips.py" "$coco" "$work/mixed" 4
carq train --config "$here/footage.toml" --model "$work/propagation" \
    --dataset "$work/mixed" -o "$work/footage"

cp "$work/footage/model.safetensors" "$here/coco.safetensors"
python "$here/make_negatives.py" "$here/coco.safetensors" "$coco/images" "$here/negatives.safetensors"
python "$here/make_crop_negatives.py" "$coco" "$here/crop_negatives.safetensors"
python "$here/export_propagator.py" "$here/propagator.onnx"
carq eval --dataset "$work/stuff-labels/held_out.json" --root "$coco"
