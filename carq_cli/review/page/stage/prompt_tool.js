// The default tool: it selects objects, and prompts SAM with clicks and a box.

import { computeDraftMask } from "../editing/draft_model.js";
import { listInactiveDrafts, prepareDraft, resumeDraft, setMarks } from "../editing/drafts.js";
import { isPickable, pickTrack } from "../editing/selection.js";
import { focusDraftClass } from "../panels/draft.js";
import { getShownDraft } from "../state/selectors.js";
import { state, updateState } from "../state/store.js";
import { trackDrag } from "../util/dom.js";
import { commitGesture, createBox } from "./handles.js";
import { getFramePoint, isInFrame } from "./view.js";

/** A pointer movement of up to this distance is a click, not a drag. */
const DRAG_THRESHOLD_PIXELS = 5;

export const isDrag = (downEvent, event) =>
  Math.hypot(event.clientX - downEvent.clientX, event.clientY - downEvent.clientY) >
  DRAG_THRESHOLD_PIXELS;

/** Return the id of the topmost selectable object at the frame's `point`, or null. */
export const findTrackIdAt = (point) =>
  state.objects.findLast((each) => isPickable(each) && each.mask.contains(point))?.track.id ?? null;

const findInactiveDraftAt = (point) =>
  listInactiveDrafts().findLast(
    (draft) => draft.frame === state.shown.frame && computeDraftMask(draft).contains(point),
  );

/** Return whether a click at `point` would be the first prompt of a draft. */
export function isFirstPrompt(point) {
  if (!isInFrame(point) || state.picking) return false;
  if (state.draft) return !getShownDraft()?.marks.length;
  return findTrackIdAt(point) === null && !findInactiveDraftAt(point);
}

function handleClick(point, inside) {
  const id = findTrackIdAt(point);
  const inactiveDraft = !state.draft && !state.picking && findInactiveDraftAt(point);
  if (inactiveDraft) resumeDraft(inactiveDraft);
  else if (!state.draft && (id !== null || state.picking || !isInFrame(point))) pickTrack(id);
  else if (isInFrame(point) && (inside || state.draft)) {
    setMarks([...prepareDraft(null).marks, { point, inside }]);
  }
}

export function startPrompt(downEvent, inside) {
  const from = getFramePoint(downEvent);
  let isDragging = false;
  const dragBox = (event) => {
    isDragging ||= isDrag(downEvent, event);
    const box = isDragging && inside && !state.picking && createBox(from, getFramePoint(event));
    if (!box) return;
    const otherMarks = prepareDraft(null).marks.filter((mark) => !mark.box);
    updateState({ gesture: { marks: [...otherMarks, { box, inside }] } });
  };
  trackDrag(downEvent, dragBox, () => {
    if (isDragging) commitGesture();
    else handleClick(from, inside);
    focusDraftClass();
  });
}
