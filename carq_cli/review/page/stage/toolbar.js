// The toolbar beside the image, and the controls of the preferences.

import { closePolygon, getOpenPolygon } from "../editing/drafts.js";
import { state, updatePreferences, updateState, watchState } from "../state/store.js";
import { $ } from "../util/dom.js";
import { isBrushActive } from "./paint_tools.js";

export function selectTool(tool) {
  if (tool !== state.tool && getOpenPolygon()) closePolygon();
  updateState({ tool, hoveredId: null });
}

const controls = [...document.querySelectorAll("[data-preference]")];
const getValueProperty = ({ type }) => (type === "checkbox" ? "checked" : "valueAsNumber");

for (const control of controls) {
  control.oninput = () =>
    updatePreferences({ [control.dataset.preference]: control[getValueProperty(control)] });
}

watchState(["preferences"], () => {
  for (const control of controls) {
    control[getValueProperty(control)] = state.preferences[control.dataset.preference];
  }
  $("brush-size").textContent = `${state.preferences.brushSize} px`;
});

watchState(["tool", "showMasks", "video"], () => {
  for (const button of $("tools").children)
    button.ariaPressed = button.dataset.command === state.tool;
  $("brush-options").hidden = !isBrushActive();
  $("masks").ariaPressed = !state.showMasks;
});
