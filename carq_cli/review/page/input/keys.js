// Runs the command of each shortcut, and keeps the focus where the next key is meant to go.

import { isBrushActive } from "../stage/paint_tools.js";
import { state } from "../state/store.js";
import { $ } from "../util/dom.js";
import { COMMANDS } from "./commands.js";
import { getShortcut } from "./shortcuts.js";

const TEXT_INPUT = "input:not([type=range], [type=checkbox], [type=color])";

/** Return whether the focused control `target` consumes the shortcut `keys`. */
function isHandledByControl(target, keys) {
  // A dialog's control keeps the focus for a moment after the dialog has closed.
  if (target.closest("dialog")) return false;
  if (target === $("other-id")) return !/Arrow|Escape|Space/.test(keys);
  if (target === $("draft-class")) {
    const isNavigation = keys.includes("Arrow") && !target.value;
    const isBrushSize = (keys === "[" || keys === "]") && isBrushActive();
    return !(isNavigation || isBrushSize || /Enter$|^Ctrl\+(Shift\+)?Z$/.test(keys));
  }
  if (target.matches("button, a, [type=checkbox]")) return keys === "Enter" || keys === "Space";
  if (target.matches("[type=range]")) return target !== $("scrubber") && keys.includes("Arrow");
  return target.matches(`select, ${TEXT_INPUT}`);
}

addEventListener("keydown", (event) => {
  if (!state.video || !event.key || event.isComposing || state.gesture) return;
  if (document.querySelector("dialog[open]")) return;
  const { target } = event;
  const keys = getShortcut(event);
  // Escape first leaves a field or closes the popover, so that it discards nothing by accident.
  if (keys === "Escape") {
    target.blur();
    const isInField =
      target.matches(TEXT_INPUT) && !state.picking && state.draft?.marks.length !== 0;
    if (isInField || document.querySelector(":popover-open")) return;
  } else if (isHandledByControl(target, keys)) return;
  const command = Object.values(COMMANDS).find(
    (each) => each.keys.includes(keys) && each.isEnabled(),
  );
  if (!command) return;
  event.preventDefault();
  if (!event.repeat || command.repeats) command.run();
});

// A click focuses no button, so that Enter and Space remain shortcuts. It leaves a new object's
// class focused while the user draws, and any field focused while the user clicks a button.
addEventListener("mousedown", (event) => {
  if (event.target.closest("button, #image")) event.preventDefault();
});
$("image").addEventListener(
  "pointerdown",
  () => document.activeElement !== $("draft-class") && document.activeElement.blur(),
  { capture: true },
);

// A control that was set with the pointer returns the keyboard to the shortcuts.
addEventListener("click", ({ target, pointerType }) => {
  const isSetByPointer = pointerType && target.matches("[type=range], [type=checkbox]");
  if (isSetByPointer && !target.closest("dialog")) target.blur();
});
$("speed").addEventListener("change", ({ target }) => target.blur());
