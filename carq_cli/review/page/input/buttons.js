// Binds each `data-command` button to its command, and gives `data-icon` buttons their icons.

import { state, watchState } from "../state/store.js";
import { createElement } from "../util/dom.js";
import { setIcon } from "../util/icons.js";
import { COMMANDS } from "./commands.js";
import { formatShortcut } from "./shortcuts.js";

const TRANSIENT_BUTTON = ":is(#inspector, #jobs, #class-list, dialog) button";

const buttons = [...document.querySelectorAll("[data-command]")];

function setTooltip(button, detail) {
  const { title, keys } = COMMANDS[button.dataset.command];
  const shortcut = keys.length ? ` (${formatShortcut(keys[0])})` : "";
  button.title = (detail ? `${title}: ${detail}` : title) + shortcut;
}

for (const button of document.querySelectorAll("[data-icon]")) setIcon(button, button.dataset.icon);

for (const button of buttons) {
  const { title, keys, run } = COMMANDS[button.dataset.command];
  setTooltip(button);
  button.ariaLabel = button.textContent ? null : title;
  button.disabled = true;
  button.onclick = () => run();
  if ("key" in button.dataset) {
    button.append(createElement("kbd", { ariaHidden: true }, formatShortcut(keys[0])));
  }
}

watchState(
  ["selectedTracks", "draft", "lockedIds", "position", "doubts", "queue", "undoLabel", "redoLabel"],
  () => {
    for (const button of state.video ? buttons : []) {
      const { command } = button.dataset;
      button.disabled = !COMMANDS[command].isEnabled();
      if (command === "undo" || command === "redo") {
        setTooltip(button, !state.draft && state[`${command}Label`]);
      }
    }
  },
);

/** Whether the first click of the current sequence was on a button that may then disappear */
let isOnTransientButton = false;

// A click may replace its panel, so the rest of a double click must not press what appears there.
// Elsewhere, such as on Undo or Next frame, rapid clicks all count.
addEventListener(
  "click",
  (event) => {
    if (event.detail <= 1) isOnTransientButton = Boolean(event.target.closest(TRANSIENT_BUTTON));
    else if (isOnTransientButton) {
      event.stopPropagation();
      event.preventDefault();
    }
  },
  { capture: true },
);
