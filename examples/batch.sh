#!/usr/bin/env bash
# Annotate every video under a directory, overnight:
#
#   nohup examples/batch.sh ~/footage results --classes person,car &
#
# Run it again after a crash or a reboot, or when videos are added. Finished videos are skipped
# and an interrupted one resumes. Options after the two directories go to `carq segment`.
set -euo pipefail

if (($# < 2)); then
    echo "usage: $0 VIDEO_DIRECTORY OUTPUT_DIRECTORY [OPTION]..." >&2
    exit 2
fi
videos=$(cd "$1" && pwd -P)
mkdir -p "$2"
output=$(cd "$2" && pwd -P)
shift 2

# `-exec +` passes many videos per call, so the model is not loaded for each. The output directory
# is left out, or its previews would be annotated in turn.
status=0
find "$videos" -samefile "$output" -prune -o -type f ! -name '.*' \
    \( -iname '*.mp4' -o -iname '*.mov' -o -iname '*.mkv' -o -iname '*.avi' -o -iname '*.webm' \) \
    -exec carq segment --output "$output" --json "$@" -- {} + \
    >"$output/report.jsonl" 2>"$output/carq.log" || status=1

for kind in "done" skipped incomplete failed; do
    echo "$kind: $(grep -c "\"status\": \"$kind\"" "$output/report.jsonl" || true)"
done
if ((status)); then
    grep '^carq: ' "$output/carq.log" >&2 || cat "$output/carq.log" >&2
fi
exit "$status"
