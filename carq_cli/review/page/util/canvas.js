// Canvas helpers: theme values, and repainting at most once per animation frame.

import { mergeBoxes } from "./math.js";

const rootStyle = getComputedStyle(document.documentElement);

/** Return the root element's CSS property `name`. */
export const getThemeValue = (name) => rootStyle.getPropertyValue(name);

/**
 * Return a function that schedules `paint(context, box)` for the next animation frame.
 *
 * The function takes the dirty box in CSS pixels, by default the whole canvas. The union of the
 * dirty boxes is cleared, clipped to and passed as `box`.
 */
export function createRedrawScheduler(canvas, paint) {
  const context = canvas.getContext("2d");
  const getCanvasBox = () => [0, 0, canvas.clientWidth, canvas.clientHeight];
  let dirtyBox = null;
  let isFullyDirty = false;

  function redraw() {
    const box = isFullyDirty ? getCanvasBox() : dirtyBox;
    [dirtyBox, isFullyDirty] = [null, false];
    if (!box) return;
    const [, , width, height] = getCanvasBox().map((side) => Math.round(side * devicePixelRatio));
    if (canvas.width !== width || canvas.height !== height)
      Object.assign(canvas, { width, height });
    // A clip on whole device pixels leaves no antialiased seam.
    const [left, top, right, bottom] = box.map((side) => Math.round(side * devicePixelRatio));
    context.save();
    context.beginPath();
    context.rect(left, top, right - left, bottom - top);
    context.clip();
    context.clearRect(0, 0, width, height);
    context.scale(devicePixelRatio, devicePixelRatio);
    paint(context, box);
    context.restore();
  }

  new ResizeObserver(() => {
    isFullyDirty = true;
    redraw();
  }).observe(canvas);

  return (box) => {
    if (!dirtyBox && !isFullyDirty) requestAnimationFrame(redraw);
    if (box) dirtyBox = mergeBoxes(box, dirtyBox ?? box);
    else isFullyDirty = true;
  };
}
