// Handles: the parts of a draft's clicks, box and polygons that can be dragged or removed.

import { setMarks } from "../editing/drafts.js";
import { getShownDraft } from "../state/selectors.js";
import { state, updateState } from "../state/store.js";
import { trackDrag } from "../util/dom.js";
import { clamp, computeDistance, padBox } from "../util/math.js";
import { clampToFrame, getFramePoint, getViewTransform, isInFrame } from "./view.js";

const HANDLE_RADIUS_PIXELS = 8;
const BOX_EDGE_RADIUS_PIXELS = 4;

/** Return the frame points of the handles of `mark`. Each tool has handles for its own marks. */
export function listHandlePoints({ point, box, vertices }) {
  if (state.tool === "polygon") return vertices ?? [];
  if (state.tool !== "prompt") return [];
  if (!box) return point ? [point] : [];
  const [left, top, right, bottom] = box;
  return [
    { x: left, y: top },
    { x: right, y: top },
    { x: right, y: bottom },
    { x: left, y: bottom },
  ];
}

const isInBox = ({ x, y }, [left, top, right, bottom]) =>
  left <= x && x <= right && top <= y && y <= bottom;

/** Return the handle at the frame's `point`: a `mark` and an `index`, or null for a box's edge. */
export function findHandle(point) {
  const { scale } = getViewTransform();
  const marks = getShownDraft()?.marks ?? [];
  for (const mark of marks.toReversed()) {
    const index = listHandlePoints(mark).findIndex(
      (each) => computeDistance(each, point) * scale <= HANDLE_RADIUS_PIXELS,
    );
    if (index >= 0) return { mark, index };
  }
  const mark = state.tool === "prompt" && marks.find(({ box }) => box);
  if (!mark) return null;
  const padding = BOX_EDGE_RADIUS_PIXELS / scale;
  const isOnEdge =
    isInBox(point, padBox(mark.box, padding)) && !isInBox(point, padBox(mark.box, -padding));
  return isOnEdge ? { mark, index: null } : null;
}

/** Return the box with the opposite corners `from` and `to`, or null if it is under a pixel. */
export function createBox(from, to) {
  const [a, b] = [from, to].map(clampToFrame);
  if (Math.abs(a.x - b.x) < 1 || Math.abs(a.y - b.y) < 1) return null;
  return [Math.min(a.x, b.x), Math.min(a.y, b.y), Math.max(a.x, b.x), Math.max(a.y, b.y)];
}

/** Return the mark of `handle` after a drag between two frame points, or null if it is invalid. */
function moveHandle({ mark, index }, from, to) {
  if (mark.point) return isInFrame(to) ? { ...mark, point: to } : null;
  if (mark.vertices) return { ...mark, vertices: mark.vertices.with(index, clampToFrame(to)) };
  const [left, top, right, bottom] = mark.box;
  const shift = [
    clamp(to.x - from.x, -left, state.video.width - right),
    clamp(to.y - from.y, -top, state.video.height - bottom),
  ];
  const box =
    index === null
      ? mark.box.map((side, i) => side + shift[i % 2])
      : createBox(listHandlePoints(mark)[(index + 2) % 4], to);
  return box && { ...mark, box };
}

/** Return the draft's marks with `mark` replaced by `replacements`. */
const replaceMark = (mark, ...replacements) =>
  state.draft.marks.flatMap((each) => (each === mark ? replacements : each));

export function dragHandle(downEvent, handle) {
  const from = getFramePoint(downEvent);
  const moveTo = (event) => {
    const moved = moveHandle(handle, from, getFramePoint(event));
    if (moved && state.draft) updateState({ gesture: { marks: replaceMark(handle.mark, moved) } });
  };
  trackDrag(downEvent, moveTo, commitGesture);
}

/** End the gesture, and make its marks the draft's. */
export function commitGesture() {
  if (state.gesture && state.draft) setMarks(state.gesture.marks);
  updateState({ gesture: null });
}

/** Remove a click, a box or a vertex. A triangle is removed whole. */
export function removeHandle({ mark, index }) {
  const vertices = mark.vertices?.toSpliced(index, 1) ?? [];
  setMarks(vertices.length < 3 ? replaceMark(mark) : replaceMark(mark, { ...mark, vertices }));
}
