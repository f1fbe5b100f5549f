// The upper canvas: the drafts, their handles and the preview. A brush repaints only its dirty box.

import { computeDraftMask } from "../editing/draft_model.js";
import { getDraftColor, listInactiveDrafts } from "../editing/drafts.js";
import { NEW_TRACK_COLOR } from "../state/optimistic.js";
import { getShownDraft } from "../state/selectors.js";
import { state, watchState } from "../state/store.js";
import { createRedrawScheduler, getThemeValue } from "../util/canvas.js";
import { $ } from "../util/dom.js";
import { padBox } from "../util/math.js";
import { listHandlePoints } from "./handles.js";
import { applyViewTransform, fillMask, strokeMask } from "./paint.js";
import { getViewTransform, toCanvasBox, toCanvasPoint } from "./view.js";

/** How far an outline extends beyond its mask on the canvas, with room for antialiasing */
const OUTLINE_MARGIN_PIXELS = 3;
const DASHES = [6, 4];

/** Stroke the canvas `points` as a dashed line that is visible on any background. */
function paintDashedLine(context, points, isClosed) {
  context.beginPath();
  for (const { x, y } of points) context.lineTo(x, y);
  if (isClosed) context.closePath();
  for (const [strokeStyle, dashes] of [
    ["#000a", []],
    ["#fff", DASHES],
  ]) {
    Object.assign(context, { strokeStyle, lineWidth: 1.5 }).setLineDash(dashes);
    context.stroke();
  }
  context.setLineDash([]);
}

function paintHandle(context, { x, y }, radius, fillStyle, strokeStyle) {
  Object.assign(context, { fillStyle, strokeStyle, lineWidth: 1.5 });
  context.beginPath();
  context.arc(x, y, radius, 0, 2 * Math.PI);
  context.fill();
  context.stroke();
}

function paintMark(context, mark, transform) {
  const points = listHandlePoints(mark).map((point) => toCanvasPoint(point, transform));
  const color = mark.inside ? "#15a362" : "#e5484d";
  if (mark.point) {
    const [{ x, y }] = points;
    paintHandle(context, points[0], 7, color, "#fff");
    context.fillStyle = "#fff";
    context.fillRect(x - 3.5, y - 0.75, 7, 1.5);
    if (mark.inside) context.fillRect(x - 0.75, y - 3.5, 1.5, 7);
    return;
  }
  paintDashedLine(context, points, !mark.isOpen);
  for (const point of points) paintHandle(context, point, 3.5, "#fff", color);
}

function paintMasks(context, transform, [dirtyLeft, , dirtyRight]) {
  const { scale, left } = transform;
  const { previewMask, gesture, preferences, shown } = state;
  for (const draft of listInactiveDrafts().filter(({ frame }) => frame === shown.frame)) {
    fillMask(context, computeDraftMask(draft), getDraftColor(draft), preferences.opacity / 2);
    strokeMask(context, computeDraftMask(draft), getThemeValue("--focus"), 1.5, scale, DASHES);
  }
  if (previewMask) {
    fillMask(context, previewMask, NEW_TRACK_COLOR, 0.3);
    strokeMask(context, previewMask, "#fffc", 1, scale);
  }
  const draft = getShownDraft();
  if (!draft || !(draft.marks.length || gesture)) return;
  // Tracing only the dirty columns keeps a stroke's cost independent of the mask's width.
  const mask = (gesture?.mask ?? computeDraftMask(draft, gesture?.marks)).cropColumns(
    Math.floor((dirtyLeft - OUTLINE_MARGIN_PIXELS - left) / scale),
    Math.ceil((dirtyRight + OUTLINE_MARGIN_PIXELS - left) / scale),
  );
  fillMask(context, mask, getDraftColor(draft), Math.min(preferences.opacity * 1.25, 1));
  strokeMask(context, mask, "#fff", 1.5, scale);
}

function paintOverlay(context, dirtyBox) {
  if (!state.shown) return;
  const transform = getViewTransform();
  if (state.showMasks) {
    context.save();
    applyViewTransform(context, transform);
    paintMasks(context, transform, dirtyBox);
    context.restore();
  }
  for (const mark of state.gesture?.marks ?? getShownDraft()?.marks ?? []) {
    if (listHandlePoints(mark).length) paintMark(context, mark, transform);
  }
}

const repaintOverlay = createRedrawScheduler($("overlay"), paintOverlay);
let isBlank = true;

watchState(
  [
    "shown",
    "view",
    "drafts",
    "draft",
    "redrawnId",
    "previewMask",
    "tool",
    "showMasks",
    "preferences",
  ],
  () => {
    // Playback does not pay for clearing a canvas that is already blank.
    const wasBlank = isBlank;
    isBlank = !state.previewMask && !state.drafts.some(({ frame }) => frame === state.shown?.frame);
    if (!wasBlank || !isBlank) repaintOverlay();
  },
);

watchState(["gesture"], () => {
  const box = state.gesture?.dirtyBox;
  repaintOverlay(box && padBox(toCanvasBox(box, getViewTransform()), OUTLINE_MARGIN_PIXELS));
});
