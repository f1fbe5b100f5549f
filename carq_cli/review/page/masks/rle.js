// COCO's compressed run-length encoding, to and from a mask's `bounds` (see mask.js).

export function decodeCounts(counts) {
  const [runs, bounds] = [[], []];
  for (let offset = 0, end = 0; offset < counts.length;) {
    let [value, shift, group] = [0, 0, 32];
    while (group & 32) {
      group = counts.charCodeAt(offset++) - 48;
      value |= (group & 31) << shift;
      shift += 5;
    }
    if (group & 16) value |= -1 << shift;
    runs.push(runs.length > 2 ? value + runs.at(-2) : value);
    const start = end;
    end += runs.at(-1);
    if (runs.length % 2 === 0) appendRun(bounds, start, end);
  }
  return bounds;
}

/** Encode `bounds` for a frame of `pixelCount` pixels. */
export function encodeCounts(bounds, pixelCount) {
  const ends = bounds.at(-1) === pixelCount ? bounds : [...bounds, pixelCount];
  const runs = ends.map((end, i) => end - (ends[i - 1] ?? 0));
  let counts = "";
  for (const [i, run] of runs.entries()) {
    let value = i > 2 ? run - runs[i - 2] : run;
    for (let hasMore = true; hasMore;) {
      const group = value & 31;
      value >>= 5;
      hasMore = value !== (group & 16 ? -1 : 0);
      counts += String.fromCharCode(48 + group + (hasMore ? 32 : 0));
    }
  }
  return counts;
}

/** Append the offsets `start` to `end` to `bounds`, skipping an empty run and joining adjacent. */
export function appendRun(bounds, start, end) {
  if (start >= end) return;
  if (bounds.at(-1) === start) bounds[bounds.length - 1] = end;
  else bounds.push(start, end);
}
