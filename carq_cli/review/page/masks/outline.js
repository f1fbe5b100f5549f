// Traces a mask's outline. The cost grows with the perimeter, not with the frame size.

/** Return the top and the bottom edge, {x, y}, of each vertical run of mask pixels, in order. */
export function findHorizontalEdges(bounds, height) {
  const edges = [];
  for (let i = 0; i < bounds.length; i += 2) {
    const [start, end] = [bounds[i], bounds[i + 1]];
    for (let x = Math.floor(start / height); x * height < end; x++) {
      const top = x * height;
      edges.push({ x, y: Math.max(start - top, 0) }, { x, y: Math.min(end - top, height) });
    }
  }
  return edges;
}

/** Join `edges` into closed paths. On each column boundary, consecutive endpoints form a pair. */
export function traceOutline(edges) {
  // End 2i is the left of edge i, and 2i + 1 its right.
  const x = (end) => edges[end >> 1].x + (end & 1);
  const y = (end) => edges[end >> 1].y;
  const ends = Array.from({ length: 2 * edges.length }, (_, end) => end);
  ends.sort((a, b) => x(a) - x(b) || y(a) - y(b));
  const partner = new Int32Array(ends.length);
  for (let i = 0; i < ends.length; i++) partner[ends[i]] = ends[i ^ 1];

  const path = new Path2D();
  const visited = new Uint8Array(edges.length);
  for (let first = 0; first < ends.length; first += 2) {
    if (visited[first >> 1]) continue;
    path.moveTo(x(first), y(first));
    for (let end = first; !visited[end >> 1]; end = partner[end ^ 1]) {
      visited[end >> 1] = 1;
      const next = partner[end ^ 1];
      if (y(next) === y(end)) continue;
      path.lineTo(x(next), y(end));
      path.lineTo(x(next), y(next));
    }
    path.lineTo(x(first), y(first));
  }
  return path;
}
