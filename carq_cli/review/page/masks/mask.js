// An immutable binary mask. No operation allocates or visits the whole frame.

import { bisectRight } from "../util/math.js";
import { findHorizontalEdges, traceOutline } from "./outline.js";
import { decodeCounts, encodeCounts } from "./rle.js";

export class Mask {
  #counts;
  #extent;
  #outline;

  /** `bounds` has the start and the end of each foreground run, as column-major pixel offsets. */
  constructor(bounds, { width, height }) {
    Object.assign(this, { bounds, width, height });
  }

  /** Decode the COCO RLE string `counts`, for a frame with the width and height of `size`. */
  static fromCounts(counts, size) {
    return new Mask(decodeCounts(counts), size);
  }

  get counts() {
    this.#counts ??= encodeCounts(this.bounds, this.width * this.height);
    return this.#counts;
  }

  toJSON() {
    return { width: this.width, height: this.height, counts: this.counts };
  }

  /** A Path2D to fill with the even-odd rule */
  get outline() {
    this.#outline ??= traceOutline(findHorizontalEdges(this.bounds, this.height));
    return this.#outline;
  }

  get area() {
    return this.bounds.reduce((sum, offset, i) => sum + (i % 2 ? offset : -offset), 0);
  }

  /** The bounding `box` and the `topPoint` that anchors a label, or null for an empty mask */
  get extent() {
    if (this.#extent || !this.bounds.length) return this.#extent ?? null;
    const edges = findHorizontalEdges(this.bounds, this.height);
    const topPoint = edges.reduce((top, edge) => (edge.y < top.y ? edge : top));
    const bottom = edges.reduce((max, { y }) => Math.max(max, y), 0);
    this.#extent = { box: [edges[0].x, topPoint.y, edges.at(-1).x + 1, bottom], topPoint };
    return this.#extent;
  }

  contains({ x, y }) {
    const offset = Math.floor(x) * this.height + Math.floor(y);
    return y >= 0 && y < this.height && bisectRight(this.bounds, offset) % 2 === 1;
  }

  /** Return this mask with the pixels of `other` set to the boolean `value`. */
  fill(other, value) {
    const [a, b, bounds] = [this.bounds, other.bounds, []];
    // An odd index means that the sweep is inside a run of that list.
    for (let i = 0, j = 0; i < a.length || j < b.length;) {
      const offset = Math.min(a[i] ?? Infinity, b[j] ?? Infinity);
      if (a[i] === offset) i++;
      if (b[j] === offset) j++;
      const isInside = j % 2 ? value : i % 2 === 1;
      if (isInside !== (bounds.length % 2 === 1)) bounds.push(offset);
    }
    return new Mask(bounds, this);
  }

  /** Return the part of this mask in the columns from `left` up to, but excluding, `right`. */
  cropColumns(left, right) {
    const [start, end] = [left * this.height, right * this.height];
    const [first, last] = [bisectRight(this.bounds, start), bisectRight(this.bounds, end - 1)];
    if (first === 0 && last === this.bounds.length) return this;
    const bounds = this.bounds.slice(first, last);
    if (first % 2) bounds.unshift(start);
    if (last % 2) bounds.push(end);
    return new Mask(bounds, this);
  }
}
