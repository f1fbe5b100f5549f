// The timeline's ruler: frame indices, markers for doubts and drafts, and the playhead.

import { listUnsavedDrafts } from "../editing/drafts.js";
import { getFramePosition } from "../state/selectors.js";
import { state, watchState } from "../state/store.js";
import { createRedrawScheduler, getThemeValue } from "../util/canvas.js";
import { $, trackDrag } from "../util/dom.js";
import { formatNumber } from "../util/format.js";
import { clamp } from "../util/math.js";
import { seekTo } from "./player.js";
import { fractionToPosition, positionToFraction } from "./span.js";

const canvas = $("ruler");

/** Return the pointer's x as a fraction of the ruler's width. */
export const getPointerFraction = ({ clientX }) =>
  (clientX - canvas.getBoundingClientRect().left) / canvas.clientWidth;

export function startScrubbing(downEvent) {
  const seekToPointer = (event) =>
    seekTo(Math.floor(fractionToPosition(clamp(getPointerFraction(event), 0, 0.9999))));
  seekToPointer(downEvent);
  trackDrag(downEvent, seekToPointer);
}

/** Return the smallest of 1, 2, 5, 10, 20… that is at least `minStep`. */
function computeTickStep(minStep) {
  const power = 10 ** Math.floor(Math.log10(Math.max(minStep, 1)));
  return [1, 2, 5, 10].map((multiplier) => multiplier * power).find((step) => step >= minStep);
}

/** Paint a triangle for each of `frames` in the span, at most one in every few pixels. */
function paintMarkers(context, frames, color, width, height) {
  const getFrameX = (frame) => positionToFraction(getFramePosition(frame) + 0.5) * width;
  const xs = new Set(frames.map((frame) => 2 * Math.round(getFrameX(frame) / 2)));
  context.fillStyle = color;
  for (const x of xs) {
    if (x >= 0 && x <= width) context.fill(new Path2D(`M${x} ${height - 2}l-4 -7h8z`));
  }
}

function paintRuler(context, [, , width, height]) {
  if (!state.video || !width) return;
  const { indices } = state.video;
  const getPositionX = (position) => positionToFraction(position + 0.5) * width;
  const step = computeTickStep((state.span.length * 70) / width);
  const end = Math.min(fractionToPosition(1), indices.length);
  context.font = `11px ${getThemeValue("font-family")}`;
  for (let tick = Math.floor(state.span.start / step) * step; tick < end; tick += step) {
    context.fillStyle = getThemeValue("--hover");
    context.fillRect(Math.round(getPositionX(tick)), 8, 1, height);
    context.fillStyle = getThemeValue("--muted");
    const text = formatNumber(indices[tick]);
    if (getPositionX(tick) + 5 + context.measureText(text).width < width)
      context.fillText(text, getPositionX(tick) + 5, 17);
  }
  const drafts = listUnsavedDrafts().filter(({ resultKey }) => resultKey === state.video.key);
  for (const [items, color] of [
    [state.doubts ?? [], "--doubt"],
    [drafts, "--focus"],
  ]) {
    paintMarkers(
      context,
      items.map(({ frame }) => frame),
      getThemeValue(color),
      width,
      height,
    );
  }
  movePlayhead();
}

function movePlayhead() {
  const fraction = positionToFraction(state.position + 0.5);
  $("playhead").style.translate = `${Math.round(fraction * canvas.clientWidth)}px`;
}

canvas.onpointerdown = startScrubbing;
watchState(["span", "doubts", "drafts"], createRedrawScheduler(canvas, paintRuler));
watchState(["position"], movePlayhead);
