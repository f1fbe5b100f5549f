// Zoom and pan: the transform from frame pixels to canvas pixels.

import { state, updateState } from "../state/store.js";
import { $ } from "../util/dom.js";
import { clamp } from "../util/math.js";

const MARGIN_PIXELS = 12;
const MAX_SCALE = 40;
/** `revealBox` enlarges a box to this size on the canvas, but not beyond `MAX_REVEAL_SCALE`. */
const MIN_REVEAL_PIXELS = 48;
const MAX_REVEAL_SCALE = 8;

/** Return the transform that draws frame pixel (x, y) at (left + x·scale, top + y·scale). */
export function getViewTransform() {
  const { zoom, x, y } = state.view;
  const { clientWidth, clientHeight } = $("image");
  const { width, height } = state.video;
  const fitScale = Math.min(
    (clientWidth - 2 * MARGIN_PIXELS) / width,
    (clientHeight - 2 * MARGIN_PIXELS) / height,
  );
  const scale = fitScale * zoom;
  const left = clientWidth / 2 - (width / 2 + x) * scale;
  return { scale, left, top: clientHeight / 2 - (height / 2 + y) * scale };
}

/** Return the frame coordinates of a pointer event. */
export function getFramePoint({ clientX, clientY }) {
  const { scale, left, top } = getViewTransform();
  const { x, y } = $("image").getBoundingClientRect();
  return { x: (clientX - x - left) / scale, y: (clientY - y - top) / scale };
}

export const clampToFrame = ({ x, y }) => ({
  x: clamp(x, 0, state.video.width),
  y: clamp(y, 0, state.video.height),
});

export const isInFrame = ({ x, y }) =>
  x >= 0 && y >= 0 && x < state.video.width && y < state.video.height;

/** Convert a point in the frame to the canvas, under `transform`. */
export const toCanvasPoint = ({ x, y }, { scale, left, top }) => ({
  x: left + x * scale,
  y: top + y * scale,
});

export const toCanvasBox = (box, { scale, left, top }) =>
  box.map((side, i) => (i % 2 ? top : left) + side * scale);

/** Set the view. The frame is centered at zoom 1, and its edge stops short of the view's center. */
function setView(zoom, x, y) {
  const clampOffset = (value, side) => {
    const maxOffset = (side / 2) * (1 - 1 / zoom ** 2);
    return clamp(value, -maxOffset, maxOffset);
  };
  updateState({
    view: { zoom, x: clampOffset(x, state.video.width), y: clampOffset(y, state.video.height) },
  });
}

/** Multiply the zoom by `factor` around the frame's `point`, by default the view's center. */
export function zoomBy(factor, point) {
  const { zoom, x, y } = state.view;
  const nextZoom = clamp(
    zoom * factor,
    1,
    Math.max((zoom * MAX_SCALE) / getViewTransform().scale, 1),
  );
  const anchorX = point ? point.x - state.video.width / 2 : x;
  const anchorY = point ? point.y - state.video.height / 2 : y;
  setView(
    nextZoom,
    anchorX + ((x - anchorX) * zoom) / nextZoom,
    anchorY + ((y - anchorY) * zoom) / nextZoom,
  );
}

export function panBy(deltaX, deltaY) {
  const { zoom, x, y } = state.view;
  const { scale } = getViewTransform();
  setView(zoom, x - deltaX / scale, y - deltaY / scale);
}

/** Pan and zoom, if necessary, so that the frame's `box` is wholly visible and large enough. */
export function revealBox(box) {
  const transform = getViewTransform();
  const { clientWidth, clientHeight } = $("image");
  const [left, top, right, bottom] = toCanvasBox(box, transform);
  const [width, height] = [right - left, bottom - top];
  const growth = Math.min(
    MIN_REVEAL_PIXELS / Math.max(width, height),
    MAX_REVEAL_SCALE / transform.scale,
  );
  const isVisible = left >= 0 && top >= 0 && right <= clientWidth && bottom <= clientHeight;
  if (isVisible && growth <= 1) return;
  const factor = Math.min(
    Math.max(growth, 1),
    (0.7 * clientWidth) / width,
    (0.7 * clientHeight) / height,
  );
  const { width: frameWidth, height: frameHeight } = state.video;
  setView(
    Math.max(state.view.zoom * factor, 1),
    (box[0] + box[2] - frameWidth) / 2,
    (box[1] + box[3] - frameHeight) / 2,
  );
}

export const resetZoom = () => setView(1, 0, 0);
