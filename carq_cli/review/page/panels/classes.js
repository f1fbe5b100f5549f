// The class list, in which classes are added, renamed, colored and removed.

import { enqueueCommand } from "../client/queue.js";
import { state, updatePreferences, watchState } from "../state/store.js";
import { $, createElement, createSpan, handleSubmit } from "../util/dom.js";
import { formatNumber } from "../util/format.js";
import { createIconButton } from "../util/icons.js";
import { VirtualList } from "../util/virtual_list.js";

const list = new VirtualList($("class-list"), 28, ({ name, color, count }) =>
  createElement(
    "div",
    { className: "class" },
    createElement("input", { type: "color", defaultValue: color, ariaLabel: `Colour of ${name}` }),
    createElement("input", { className: "grow", defaultValue: name, ariaLabel: `Name of ${name}` }),
    count ? createSpan("muted", formatNumber(count)) : createIconButton("trash", `Remove ${name}`),
  ),
);

list.addItemListener("change", ({ name }, { target }) => {
  const value = target.value.trim();
  if (target.type === "color") {
    enqueueCommand({ type: "SetClassColor", name, color: value });
    updatePreferences({ colorByClass: true });
  } else if (value && value !== name) {
    enqueueCommand({ type: "RenameClass", old_name: name, name: value });
  }
  // The row shows the saved value, in case the server refuses the new one.
  target.value = target.defaultValue;
  target.blur();
});

list.addItemListener("keydown", (_, { key, target }) => {
  if (key === "Escape") target.value = target.defaultValue;
  if (key === "Enter" && target.matches("input")) target.blur();
});

list.addItemListener("click", ({ name }, { target }) => {
  if (target.closest("button")) enqueueCommand({ type: "RemoveClass", name });
});

handleSubmit($("add-class"), ({ newClass: input }) => {
  enqueueCommand({ type: "AddClass", name: input.value.trim() });
  input.value = "";
});

watchState(["result"], () => {
  const compareClasses = (a, b) =>
    Boolean(b.count) - Boolean(a.count) || a.name.localeCompare(b.name);
  list.setItems(state.result.classes.toSorted(compareClasses));
});
