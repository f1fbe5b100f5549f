// The history of edits, newest first. A click undoes or redoes every step up to that one.

import { createLatestLoader } from "../client/latest_loader.js";
import { stepHistory } from "../editing/edits.js";
import { state, watchState } from "../state/store.js";
import { $, createElement, createSpan } from "../util/dom.js";
import { VirtualList } from "../util/virtual_list.js";

/** The result that the list describes. A row's `offset` is valid only for it. */
let listedResult = null;

const list = new VirtualList($("history-list"), 28, ({ label, offset }) =>
  createElement(
    "div",
    { className: offset > 0 ? "step muted" : "step", ariaCurrent: offset === 0, title: label },
    createSpan("name", label),
  ),
);

list.addItemListener("click", ({ offset }) => {
  if (listedResult !== state.result || state.queue.length) return;
  for (let i = 0; i < Math.abs(offset); i++) {
    stepHistory(offset < 0 ? "Undo" : "Redo", { cancels_job: false });
  }
});

const loadHistory = createLatestLoader("history", ({ undo, redo }) => {
  listedResult = state.result;
  const steps = [{ label: "Before any edit" }, ...undo, ...redo];
  list.setItems(
    steps.map(({ label }, index) => ({ label, offset: index - undo.length })).reverse(),
  );
  list.scrollToItem(({ offset }) => offset === 0);
});

watchState(["result", "tab"], () => state.tab === "history" && loadHistory());
