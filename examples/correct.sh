#!/usr/bin/env bash
# Annotate a clip, correct it, then score and train the model on the corrections:
#
#   examples/correct.sh work                                 # lists the tracks and the doubts
#   examples/correct.sh work --add helmet@18:262,241,425,360 # takes any options of carq edit,
#   examples/correct.sh work annotations.xml                 # or a file that CVAT exported
#
# VIDEO, MODEL and STEPS change the clip, the model and the length of training.
set -euo pipefail

work=${1:?usage: $0 DIRECTORY [EDIT_OPTION... | CORRECTED_FILE]}
shift
video=${VIDEO:-$(dirname "$0")/clip.mp4}
model=${MODEL:-coco}
result=$work/$(basename "${video%.*}")

carq segment "$video" --model "$model" -o "$work"
if [[ ! -e $work/automatic.json ]]; then
    carq export "$result" --to coco-video -o "$work/automatic.json"
fi
if (($# == 0)); then
    carq info "$result"
    carq export "$result" --to cvat -o "$work/cvat.xml"
    echo "Run this again with options for carq edit, such as --rename 1=mug. Or upload"
    echo "$work/cvat.xml to a CVAT task of $video, and run this with the file that CVAT exports."
    exit
fi

if [[ $1 == -* ]]; then
    carq edit "$result" "$@"
else
    carq edit "$result" --labels "$1"
fi
carq eval --dataset "$result/annotations.json" --results "$work/automatic.json"
carq train --task vis --dataset "$result/annotations.json" --model "$model" \
    --steps "${STEPS:-200}" -o "$work/run" --overwrite
