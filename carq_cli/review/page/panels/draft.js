// The inspector's panel for the draft that is being edited.

import { computeDraftMask } from "../editing/draft_model.js";
import { getDraftColor, getOpenPolygon, saveDraft, storeDraft } from "../editing/drafts.js";
import { getCurrentFrame } from "../state/selectors.js";
import { state, watchState } from "../state/store.js";
import { $, focusInput } from "../util/dom.js";
import { formatCount, formatFrameRange, formatTrackTitle } from "../util/format.js";

const classInput = $("draft-class");

function formatStatus(draft) {
  if (draft.isPredicting) return state.modelReady ? "Drawing…" : "Loading the model…";
  if (!draft.marks.length) return "Nothing is drawn yet";
  const { area } = computeDraftMask(draft);
  return `${formatCount(area, "pixel")} in ${formatFrameRange(draft.frame, draft.frame)}`;
}

function formatHint({ marks, frame }) {
  if (marks.length && frame !== getCurrentFrame()) return "This mask is kept in its own frame.";
  if (getOpenPolygon())
    return "Click the next corner. Double-click or press Enter to close the polygon.";
  return {
    prompt: marks.length
      ? "Click what the mask misses, and right-click what is not the object. " +
        "Drag a marker to move it, or right-click to remove it."
      : "Click the object, or drag a box around it.",
    brush: "Drag to paint. Drag with the right button to erase.",
    eraser: "Drag to erase. Drag with the right button to paint.",
    polygon: "Click to start a polygon that adds pixels, or right-click for one that removes them.",
  }[state.tool];
}

/** Focus the class of a new object, so that typing names it instead of running shortcuts. */
export function focusDraftClass() {
  if (state.draft?.id === null && document.activeElement !== classInput) focusInput(classInput);
}

/** Return whether the draft has a mask to save. An existing track's may be empty, for absence. */
export function canSaveDraft() {
  const { draft } = state;
  return Boolean(draft?.marks.length && (draft.id !== null || hasDraftPixels()));
}

export const hasDraftPixels = () =>
  state.draft.isPredicting || computeDraftMask(state.draft).area > 0;

/** Return whether the draft has a class. If not, ask the user for it. */
export const validateDraftClass = () => state.draft.id !== null || classInput.reportValidity();

/** Save the draft, as `saveDraft` does, if it has a class. */
export function submitDraft(range) {
  if (!validateDraftClass()) return;
  classInput.blur();
  saveDraft(range);
}

classInput.oninput = () => storeDraft({ ...state.draft, name: classInput.value });

watchState(["draft", "tracks", "tool", "position", "modelReady"], () => {
  const { draft } = state;
  $("draft").hidden = !draft;
  if (!draft) return;
  const track = state.tracks.get(draft.id);
  $("draft").style.setProperty("--color", getDraftColor(draft));
  $("draft-title").textContent = track ? `Fix ${formatTrackTitle(track)}` : "New object";
  $("draft-status").textContent = formatStatus(draft);
  $("draft-hint").textContent = formatHint(draft);
  $("draft-return").hidden = !draft.marks.length || draft.frame === getCurrentFrame();
  classInput.hidden = draft.id !== null;
  if (classInput.value !== draft.name) classInput.value = draft.name;
});
