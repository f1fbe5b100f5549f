// Converts shapes to masks. A mask has exactly the pixels whose centers are inside the shape.

import { clamp, computeDistance } from "../util/math.js";
import { Mask } from "./mask.js";
import { appendRun } from "./rle.js";

/** Return a mask of `size` from `findCrossings(x)`: the ascending y of the shape's edges at `x`. */
function rasterizeColumns(left, right, findCrossings, size) {
  const bounds = [];
  const toRow = (y) => clamp(Math.ceil(y - 0.5), 0, size.height);
  for (let x = Math.max(Math.floor(left), 0); x < Math.min(right, size.width); x++) {
    const offsets = findCrossings(x + 0.5).map((y) => x * size.height + toRow(y));
    for (let i = 0; i < offsets.length; i += 2) appendRun(bounds, offsets[i], offsets[i + 1]);
  }
  return new Mask(bounds, size);
}

/** Return the y of each edge of the polygon `vertices` that crosses `x`. */
function findPolygonCrossings(vertices, x) {
  return vertices.flatMap((to, i) => {
    const from = vertices.at(i - 1);
    if (from.x <= x === to.x <= x) return [];
    return from.y + ((to.y - from.y) * (x - from.x)) / (to.x - from.x);
  });
}

/** Return the mask of the polygon `vertices`, by the even-odd rule. */
export function rasterizePolygon(vertices, size) {
  const xs = vertices.map(({ x }) => x);
  const findCrossings = (x) => findPolygonCrossings(vertices, x).sort((a, b) => a - b);
  return rasterizeColumns(Math.min(...xs), Math.max(...xs), findCrossings, size);
}

/** Return the mask that a round brush of `radius` paints from the point `from` to `to`. */
export function rasterizeSegment(from, to, radius, size) {
  const scale = radius / (computeDistance(from, to) || 1);
  const normal = { x: (to.y - from.y) * scale, y: (from.x - to.x) * scale };
  const shift = ({ x, y }, sign) => ({ x: x + sign * normal.x, y: y + sign * normal.y });
  const rectangle = [shift(from, 1), shift(to, 1), shift(to, -1), shift(from, -1)];
  // The shape is convex, so each column has one run, between its extreme crossings.
  const findCrossings = (x) => {
    const ys = findPolygonCrossings(rectangle, x);
    for (const center of [from, to]) {
      const halfChord = Math.sqrt(radius ** 2 - (x - center.x) ** 2);
      if (halfChord > 0) ys.push(center.y - halfChord, center.y + halfChord);
    }
    return ys.length ? [Math.min(...ys), Math.max(...ys)] : [];
  };
  const [left, right] = [Math.min(from.x, to.x) - radius, Math.max(from.x, to.x) + radius];
  return rasterizeColumns(left, right, findCrossings, size);
}
