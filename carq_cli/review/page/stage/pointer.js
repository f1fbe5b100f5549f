// Routes pointer input on the image to panning, zooming, a handle or the current tool.

import { getOpenPolygon } from "../editing/drafts.js";
import { setPreviewPoint } from "../editing/prediction.js";
import { pickTrack } from "../editing/selection.js";
import { state, updateState, watchState } from "../state/store.js";
import { seekTo } from "../timeline/player.js";
import { $, trackDrag } from "../util/dom.js";
import { clamp } from "../util/math.js";
import { dragHandle, findHandle, removeHandle } from "./handles.js";
import {
  addVertex,
  getBrushCenter,
  isBrushActive,
  scaleBrush,
  startStroke,
} from "./paint_tools.js";
import { findTrackIdAt, isDrag, isFirstPrompt, startPrompt } from "./prompt_tool.js";
import { getFramePoint, getViewTransform, panBy, toCanvasPoint, zoomBy } from "./view.js";

const canvas = $("image");
/** The latest pointer event over the image, or null if the pointer has left it */
let lastEvent = null;

/** Pan during a drag. A click with Shift toggles the object in the selection. */
function startPanning(downEvent) {
  let [previous, isDragging] = [downEvent, false];
  const panTo = (event) => {
    isDragging ||= isDrag(downEvent, event);
    panBy(event.clientX - previous.clientX, event.clientY - previous.clientY);
    previous = event;
  };
  trackDrag(downEvent, panTo, () => {
    if (!isDragging && downEvent.button === 0)
      pickTrack(findTrackIdAt(getFramePoint(previous)), true);
  });
}

function showBrushCursor() {
  const cursor = $("brush-cursor");
  cursor.hidden = !lastEvent || !state.shown || !isBrushActive();
  if (cursor.hidden) return;
  const transform = getViewTransform();
  const { x, y } = toCanvasPoint(getBrushCenter(lastEvent), transform);
  const diameter = state.preferences.brushSize * transform.scale;
  cursor.style.width = cursor.style.height = `${diameter}px`;
  cursor.style.translate = `${x - diameter / 2}px ${y - diameter / 2}px`;
}

canvas.onpointerdown = (event) => {
  if (!state.shown || state.gesture) return;
  setPreviewPoint(null);
  if (event.button === 1 || event.shiftKey) return startPanning(event);
  seekTo(state.shown.position);
  const inside = event.button === 0 && !event.altKey && !event.ctrlKey;
  const handle = !getOpenPolygon() && findHandle(getFramePoint(event));
  if (handle && inside) dragHandle(event, handle);
  else if (handle) removeHandle(handle);
  else if (state.tool === "prompt" || state.picking) startPrompt(event, inside);
  else if (state.tool === "polygon") addVertex(event, inside);
  else startStroke(event, inside === (state.tool === "brush"));
};

canvas.onpointermove = (event) => {
  lastEvent = event;
  showBrushCursor();
  if (!state.shown || event.buttons) return;
  const point = getFramePoint(event);
  const isPromptTool = state.tool === "prompt";
  const hoveredId = (isPromptTool || state.picking) && !state.draft ? findTrackIdAt(point) : null;
  if (event.shiftKey) canvas.style.cursor = "grab";
  else if (findHandle(point)) canvas.style.cursor = "move";
  else canvas.style.cursor = hoveredId === null ? "" : "pointer";
  updateState({ hoveredId });
  setPreviewPoint(isPromptTool && !state.playing && isFirstPrompt(point) ? point : null);
};

canvas.onpointerleave = () => {
  lastEvent = null;
  showBrushCursor();
  setPreviewPoint(null);
  updateState({ hoveredId: null });
};

canvas.oncontextmenu = (event) => event.preventDefault();

canvas.onwheel = (event) => {
  event.preventDefault();
  if (!state.shown) return;
  if (event.altKey && isBrushActive()) return scaleBrush(event.deltaY < 0 ? 1.2 : 1 / 1.2);
  // A touchpad pinch arrives as a wheel event with `ctrlKey` and a much smaller `deltaY`.
  const amount = clamp(event.deltaY * (event.ctrlKey ? 5 : 1), -120, 120);
  zoomBy(Math.exp(-amount / 500), getFramePoint(event));
};

watchState(["tool", "view", "preferences"], showBrushCursor);
