// Numbers, sorted lists and boxes. A box is [left, top, right, bottom].

export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

/** Return the number of items that are <= `value` in the ascending `list`. */
export function bisectRight(list, value) {
  let [low, high] = [0, list.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (list[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** Return the index of the last item <= `value` in the ascending `list`, or 0 if there is none. */
export const findFloorIndex = (list, value) => Math.max(bisectRight(list, value) - 1, 0);

export const computeDistance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);

export const isOverlapping = (a, b) => a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];

/** Return the smallest box that contains the boxes `a` and `b`. */
export const mergeBoxes = (a, b) => a.map((side, i) => (i < 2 ? Math.min : Math.max)(side, b[i]));

export const padBox = (box, padding) => box.map((side, i) => side + (i < 2 ? -padding : padding));
