// The frame range control that dialogs share: four presets, or a first and a last frame.

import { state } from "../state/store.js";
import { $ } from "../util/dom.js";

/** Add the control to `form` at its `.frame-range`. Return functions to reset and to read it. */
export function createFrameRangeControl(form) {
  form.querySelector(".frame-range").append($("frame-range-template").content.cloneNode(true));
  const { preset, first, last } = form.elements;
  let anchorFrame = 0;

  /** Return the preset's {first, last}, in which null is unbounded. */
  const getPresetRange = () => ({
    first: ["after", "frame"].includes(preset.value) ? anchorFrame : null,
    last: ["before", "frame"].includes(preset.value) ? anchorFrame : null,
  });

  function showPreset() {
    const range = getPresetRange();
    first.value = range.first ?? state.video.indices[0];
    last.value = range.last ?? state.video.indices.at(-1);
    last.min = first.value;
  }

  for (const radio of preset) radio.onchange = showPreset;
  first.oninput = last.oninput = () => {
    for (const radio of preset) radio.checked = false;
    last.min = first.value;
  };

  return {
    /** Select the whole video. The other presets are relative to `frame`. */
    reset(frame) {
      anchorFrame = frame;
      preset.value = "all";
      showPreset();
    },
    /** Return {first, last}, in which a preset leaves the video's ends null. */
    getRange: () =>
      preset.value ? getPresetRange() : { first: first.valueAsNumber, last: last.valueAsNumber },
  };
}
