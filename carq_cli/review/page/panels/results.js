// The list of a directory's results, each with its doubt count and its done mark.

import { getJson } from "../client/api.js";
import { enqueueCommand } from "../client/queue.js";
import { state, updateState, watchState } from "../state/store.js";
import { $, createElement, createSpan } from "../util/dom.js";
import { formatNumber } from "../util/format.js";
import { createIconButton } from "../util/icons.js";
import { VirtualList } from "../util/virtual_list.js";

const SCAN_POLL_MS = 1500;

const list = new VirtualList($("result-list"), 30, ({ key, name, done, doubtCount, error }) =>
  createElement(
    "div",
    {
      className: error ? "result error" : "result",
      ariaCurrent: key === state.resultKey,
      title: error ?? name,
    },
    createIconButton("check", `${name} is done`, { ariaPressed: done }),
    createSpan("name grow", name),
    createSpan("count", doubtCount ? formatNumber(doubtCount) : ""),
  ),
);

const getOpenResult = () => state.directory.results.find(({ key }) => key === state.resultKey);

function updateResult(key, changes) {
  const results = state.directory.results.map((each) =>
    each.key === key ? { ...each, ...changes } : each,
  );
  updateState({ directory: { ...state.directory, results } });
}

/** Open the result that is `offset` rows below the open one, if there is one. */
export function openRelativeResult(offset) {
  const result = list.items[list.items.indexOf(getOpenResult()) + offset];
  if (result) updateState({ resultKey: result.key });
}

function toggleDone({ key, done }) {
  enqueueCommand({ type: "MarkDone", done: !done }, { resultKey: key });
  updateResult(key, { done: !done });
}

/** Toggle the open result's done mark. Once it is done, open the next result that is not. */
export function toggleDoneAndAdvance() {
  // While the next result is loading, the user has not seen it.
  if (state.resultKey !== state.video.key) return;
  const result = getOpenResult();
  const index = list.items.indexOf(result);
  toggleDone(result);
  const following = [...list.items.slice(index + 1), ...list.items.slice(0, index)];
  const next = following.find(({ done, error }) => !done && !error);
  if (!result.done && next) updateState({ resultKey: next.key });
}

list.addItemListener("click", (result, { target }) => {
  if (!target.closest("button")) updateState({ resultKey: result.key });
  else if (state.video && !result.error) toggleDone(result);
});

const isScanning = () =>
  state.directory.results.some(({ doubtCount, error }) => doubtCount === null && !error);

let isPolling = false;

/** Reload the list until every doubt count is known. After that, its order stays fixed. */
async function pollDuringScan() {
  isPolling = true;
  while (isScanning()) {
    await new Promise((resolve) => setTimeout(resolve, SCAN_POLL_MS));
    const previous = state.directory;
    const directory = await getJson().catch(() => previous);
    // The reply may lack a done mark that is queued, or that was set during the request.
    if (previous === state.directory && !state.queue.length) updateState({ directory });
  }
  isPolling = false;
}

watchState(["directory", "resultKey"], () => {
  const { isDirectory, name, results } = state.directory;
  if (!isDirectory) return;
  document.body.classList.add("directory");
  const doneCount = results.filter(({ done }) => done).length;
  $("directory-name").textContent = name;
  $("directory-progress").textContent =
    `${formatNumber(doneCount)} of ${formatNumber(results.length)} done`;
  $("done").ariaPressed = getOpenResult().done;
  $("done").lastChild.textContent = getOpenResult().done ? "Done" : "Mark as done";
  list.setItems(results);
  if (!isPolling) pollDuringScan();
});

watchState(["resultKey"], () => list.scrollToItem(({ key }) => key === state.resultKey));

watchState(["doubts"], () => {
  if (state.doubts) updateResult(state.video.key, { doubtCount: state.doubts.length });
});
