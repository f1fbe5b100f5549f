// The brush, the eraser and the polygon, which set a draft's pixels exactly.

import { computeDraftMask } from "../editing/draft_model.js";
import { closePolygon, getOpenPolygon, prepareDraft, setMarks } from "../editing/drafts.js";
import { canEditSelection } from "../editing/edits.js";
import { Mask } from "../masks/mask.js";
import { rasterizeSegment } from "../masks/rasterize.js";
import { focusDraftClass } from "../panels/draft.js";
import { showNotice } from "../panels/notices.js";
import { getSelectedTrack } from "../state/selectors.js";
import { state, updatePreferences, updateState } from "../state/store.js";
import { trackDrag } from "../util/dom.js";
import { clamp } from "../util/math.js";
import { findHandle } from "./handles.js";
import { findTrackIdAt } from "./prompt_tool.js";
import { clampToFrame, getFramePoint } from "./view.js";

const MAX_BRUSH_SIZE = 200;

export const isBrushActive = () => state.tool === "brush" || state.tool === "eraser";

/** Multiply the brush's diameter by `factor`, and change it by at least one pixel. */
export function scaleBrush(factor) {
  const size = (factor > 1 ? Math.ceil : Math.floor)(state.preferences.brushSize * factor);
  updatePreferences({ brushSize: clamp(size, 1, MAX_BRUSH_SIZE) });
}

/** Return the brush's center for `event`: a pixel's center for an odd size, or else its corner. */
export function getBrushCenter(event) {
  const { x, y } = getFramePoint(event);
  const snap = (value) =>
    state.preferences.brushSize % 2 ? Math.floor(value) + 0.5 : Math.round(value);
  return { x: snap(x), y: snap(y) };
}

/**
 * Return the draft to paint on, or null with a notice.
 *
 * Without a draft or a selection, adding pixels begins a new object, and removing them corrects
 * the object at the frame's `point`.
 */
function preparePaintedDraft(point, inside) {
  if (state.draft) return prepareDraft();
  if (getSelectedTrack() && !canEditSelection()) {
    showNotice("The selected object is locked.");
    return null;
  }
  const id = getSelectedTrack()?.id ?? (inside ? null : findTrackIdAt(point));
  if (id === null && !inside) {
    showNotice("Select the object to erase from.");
    return null;
  }
  const draft = prepareDraft(id);
  focusDraftClass();
  return draft;
}

export function startStroke(downEvent, inside) {
  let center = getBrushCenter(downEvent);
  const draft = preparePaintedDraft(center, inside);
  if (!draft) return;
  let [pixels, mask] = [new Mask([], state.video), computeDraftMask(draft)];
  const paintTo = (events) => {
    let added = new Mask([], state.video);
    for (const next of events.map(getBrushCenter)) {
      added = added.fill(
        rasterizeSegment(center, next, state.preferences.brushSize / 2, mask),
        true,
      );
      center = next;
    }
    if (!added.extent) return;
    [pixels, mask] = [pixels.fill(added, true), mask.fill(added, inside)];
    updateState({ gesture: { mask, dirtyBox: added.extent.box } });
  };
  paintTo([downEvent]);
  trackDrag(
    downEvent,
    (event) => paintTo(event.getCoalescedEvents()),
    () => {
      if (pixels.area && state.draft) setMarks([...state.draft.marks, { pixels, inside }]);
      updateState({ gesture: null });
    },
  );
}

/** Add a vertex at `event`, to the open polygon or to a new one that sets pixels to `inside`. */
export function addVertex(event, inside) {
  const point = clampToFrame(getFramePoint(event));
  const polygon = getOpenPolygon();
  if (!polygon) {
    const draft = preparePaintedDraft(point, inside);
    if (draft) setMarks([...draft.marks, { vertices: [point], inside, isOpen: true }]);
    return;
  }
  const { mark, index } = findHandle(point) ?? {};
  // A click on the last vertex is the end of a double click.
  if (mark === polygon && (index === 0 || index === polygon.vertices.length - 1)) closePolygon();
  else setMarks(state.draft.marks.with(-1, { ...polygon, vertices: [...polygon.vertices, point] }));
}
