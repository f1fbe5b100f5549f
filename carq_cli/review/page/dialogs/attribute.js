// The dialog that sets an attribute of the selected tracks, wholly or in a range of frames.

import { editTracks } from "../editing/edits.js";
import { getCurrentFrame } from "../state/selectors.js";
import { state } from "../state/store.js";
import { $, createElement, focusInput, handleDialogSubmit } from "../util/dom.js";
import { createFrameRangeControl } from "./frame_range.js";

const form = $("attribute-dialog").firstElementChild;
const rangeControl = createFrameRangeControl(form);

export function openAttributeDialog() {
  const keys = [...state.tracks.values()].flatMap((track) => [
    ...Object.keys(track.attributes),
    ...track.attribute_ranges.map(([key]) => key),
  ]);
  const options = [...new Set(["occluded", ...keys])].map((value) =>
    createElement("option", { value }),
  );
  $("attribute-keys").replaceChildren(...options);
  rangeControl.reset(getCurrentFrame());
  $("attribute-dialog").showModal();
  focusInput(form.elements.key);
}

handleDialogSubmit($("attribute-dialog"), ({ key, text, first, last, preset }) => {
  const range =
    preset.value === "all" ? {} : { first: first.valueAsNumber, last: last.valueAsNumber };
  editTracks("SetAttribute", { key: key.value.trim(), value: text.value.trim(), ...range });
});
