// The lower canvas: the frame, its masks and their labels.

import { getTrackColor, isSelected } from "../state/selectors.js";
import { state, watchState } from "../state/store.js";
import { createRedrawScheduler, getThemeValue } from "../util/canvas.js";
import { $ } from "../util/dom.js";
import { formatTrackTitle } from "../util/format.js";
import { clamp } from "../util/math.js";
import { applyViewTransform, fillMask, strokeMask } from "./paint.js";
import { getViewTransform, toCanvasPoint } from "./view.js";

const LABEL_HEIGHT = 18;
const MAX_LABEL_LENGTH = 28;
const FONT = `600 11px ${getThemeValue("font-family")}`;

const isHighlighted = ({ track }) => isSelected(track.id) || track.id === state.hoveredId;

/** Paint each label above or on its object. Skip it if earlier labels occupy both positions. */
function paintLabels(context, objects, transform) {
  const placedLabels = [];
  const frameRight = transform.left + state.video.width * transform.scale;
  Object.assign(context, { font: FONT, textBaseline: "middle" });
  for (const { track, mask } of objects) {
    const isLong = track.name.length > MAX_LABEL_LENGTH;
    const name = isLong ? `${track.name.slice(0, MAX_LABEL_LENGTH - 1)}…` : track.name;
    const text = formatTrackTitle({ ...track, name });
    const width = context.measureText(text).width + 12;
    const topPoint = toCanvasPoint(mask.extent.topPoint, transform);
    const x = clamp(topPoint.x - width / 2, transform.left, frameRight - width);
    const above = Math.max(topPoint.y - LABEL_HEIGHT - 4, transform.top);
    const neighbors = placedLabels.filter(
      (other) => x < other.x + other.width && other.x < x + width,
    );
    const y = [above, above + LABEL_HEIGHT + 2].find((each) =>
      neighbors.every((other) => Math.abs(each - other.y) >= LABEL_HEIGHT),
    );
    if (y === undefined) continue;
    placedLabels.push({ x, y, width });
    context.fillStyle = isSelected(track.id) ? "#fff" : "#0b0d11d9";
    context.beginPath();
    context.roundRect(x, y, width, LABEL_HEIGHT, 4);
    context.fill();
    const tint = `color-mix(in srgb, ${getTrackColor(track)} 60%, #fff)`;
    context.fillStyle = isSelected(track.id) ? "#0b0d11" : tint;
    context.fillText(text, x + 6, y + LABEL_HEIGHT / 2 + 0.5);
  }
}

function paintMasks(context, objects, scale) {
  const { opacity, showOutlines } = state.preferences;
  for (const { track, visibleMask } of objects) {
    const dimming = state.draft ? 0.4 : track.isThing ? 1 : 0.6;
    fillMask(context, visibleMask, getTrackColor(track), opacity * dimming);
    // A line of at most one device pixel is many times faster to draw.
    if (showOutlines && track.isThing) {
      strokeMask(context, visibleMask, getTrackColor(track), 1 / devicePixelRatio, scale);
    }
  }
  // The whole mask is outlined, including the parts that other objects cover.
  for (const { mask } of objects.filter(isHighlighted)) strokeMask(context, mask, "#fff", 2, scale);
}

function paintScene(context) {
  const { shown, video, preferences } = state;
  if (!shown) return;
  const transform = getViewTransform();
  const objects = (state.showMasks ? state.objects : []).filter(
    ({ track, visibleMask }) => visibleMask && track.id !== state.redrawnId,
  );

  context.save();
  applyViewTransform(context, transform);
  context.imageSmoothingEnabled = transform.scale < 4;
  if (shown.image) context.drawImage(shown.image, 0, 0, video.width, video.height);
  paintMasks(context, objects, transform.scale);
  context.restore();

  const labelledObjects = objects
    .filter((each) => (preferences.showLabels && each.track.isThing) || isHighlighted(each))
    .sort((a, b) => isHighlighted(b) - isHighlighted(a));
  paintLabels(context, labelledObjects, transform);

  $("zoom").textContent = `${Math.round(transform.scale * 100)}%`;
  // Describe the canvas's content for assistive technology and for tests.
  const label = objects.map(({ track }) => formatTrackTitle(track)).join(", ") || "no masks";
  $("image").ariaLabel = `Frame ${shown.frame}: ${label}`;
  $("image").dataset.frame = shown.frame;
}

const repaintScene = createRedrawScheduler($("image"), paintScene);

watchState(
  [
    "objects",
    "view",
    "selectedTracks",
    "hoveredId",
    "draftKey",
    "redrawnId",
    "showMasks",
    "preferences",
  ],
  () => repaintScene(),
);
