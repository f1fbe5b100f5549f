// The dialog that spreads a mask in one direction or over a range of frames.

import { spreadSelection } from "../editing/edits.js";
import { submitDraft, validateDraftClass } from "../panels/draft.js";
import { getCurrentFrame } from "../state/selectors.js";
import { state } from "../state/store.js";
import { $, handleDialogSubmit } from "../util/dom.js";
import { formatFrameRange } from "../util/format.js";
import { createFrameRangeControl } from "./frame_range.js";

const form = $("spread-dialog").firstElementChild;
const rangeControl = createFrameRangeControl(form);
form.querySelector("[value=frame]").closest("label").remove();

export function openSpreadDialog() {
  if (state.draft && !validateDraftClass()) return;
  const frame = state.draft?.frame ?? getCurrentFrame();
  rangeControl.reset(frame);
  form.elements.first.max = frame;
  $("spread-title").textContent = `Spread from ${formatFrameRange(frame, frame)}`;
  $("spread-dialog").showModal();
}

handleDialogSubmit($("spread-dialog"), () =>
  (state.draft ? submitDraft : spreadSelection)(rangeControl.getRange()),
);
