// The dialog that lists the shortcuts.

import { COMMAND_GROUPS } from "../input/commands.js";
import { formatShortcut } from "../input/shortcuts.js";
import { $, createElement } from "../util/dom.js";

const MOUSE_ACTIONS = [
  ["Select, or add a click", "Click"],
  ["Select several", "Shift Click"],
  ["Not the object, or remove a marker", "Right-click"],
  ["Box, or move a marker", "Drag"],
  ["Zoom", "Wheel"],
  ["Pan", "Shift Drag"],
  ["Brush size", "Alt Wheel"],
  ["Zoom the timeline", "Ctrl Wheel"],
  ["Scroll the timeline", "Shift Wheel"],
];

function createShortcutSection(heading, lines) {
  const rows = lines.map(([title, ...keys]) =>
    createElement(
      "div",
      { className: "row" },
      createElement("span", { className: "grow" }, title),
      ...keys.map((each) => createElement("kbd", {}, formatShortcut(each))),
    ),
  );
  return createElement("section", {}, createElement("h3", {}, heading), ...rows);
}

for (const [heading, commands] of Object.entries(COMMAND_GROUPS)) {
  const lines = Object.values(commands)
    .filter(({ keys }) => keys.length)
    .map(({ title, keys }) => [title, ...keys]);
  $("key-list").append(createShortcutSection(heading, lines));
}
$("key-list").append(createShortcutSection("Mouse", MOUSE_ACTIONS));
