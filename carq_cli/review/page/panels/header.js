// The header: the result's name and size, and whether everything is saved. Also the page's URL.

import { listUnsavedDrafts, resumeDraft } from "../editing/drafts.js";
import { getCurrentFrame, getFrameCount, isJobUnfinished } from "../state/selectors.js";
import { state, watchState } from "../state/store.js";
import { $ } from "../util/dom.js";
import { formatCount } from "../util/format.js";

/** Browsers rate-limit changes to the URL. */
const URL_UPDATE_DELAY_MS = 300;

watchState(["video"], () => {
  const { key, width, height, incomplete } = state.video;
  const { isDirectory, results } = state.directory;
  const { name } = isDirectory ? results.find((each) => each.key === key) : state.video;
  document.title = `${name} · carq review`;
  $("name").textContent = name;
  const details = [`${width}×${height}`];
  if (getFrameCount() > 1) details.push(formatCount(getFrameCount(), "frame"));
  if (incomplete) details.push(`incomplete: ${incomplete}`);
  $("video-details").textContent = details.join(" · ");
});

/** Return the save state's style and text. It is "Saved" only if nothing is left in the browser. */
function describeSaveState() {
  const { queue, syncError, jobs } = state;
  const draftCount = listUnsavedDrafts().length;
  if (syncError) {
    return [
      "error",
      queue.length ? `${formatCount(queue.length, "edit")} not saved` : "Not connected",
    ];
  }
  if (queue.length) return ["busy", "Saving…"];
  if (draftCount) return ["busy", formatCount(draftCount, "unsaved mask")];
  if (jobs.some(isJobUnfinished)) return ["busy", "Working…"];
  return state.video ? ["saved", "Saved"] : ["busy", ""];
}

function describeProblem() {
  const { queue, syncError, hasStorageError } = state;
  if (hasStorageError) {
    return `${syncError ?? ""} The browser's storage is full. Keep this tab open until it says Saved.`;
  }
  const remedy = queue.length
    ? " Your edits are kept in this browser, and will be sent again."
    : "";
  return syncError ? syncError + remedy : "";
}

watchState(["video", "queue", "syncError", "drafts", "jobs", "hasStorageError"], () => {
  [$("saved").dataset.state, $("saved").textContent] = describeSaveState();
  $("saved").disabled = !state.video || listUnsavedDrafts().length === 0;
  $("saved").title = $("saved").disabled ? "" : "Go to the next unsaved mask";
  $("problem").textContent = describeProblem();
});

// Resuming moves a draft to the end of the list, so repeated clicks visit each one.
$("saved").onclick = () => resumeDraft(listUnsavedDrafts()[0]);

let urlUpdateTimer = 0;

watchState(["video", "position"], () => {
  clearTimeout(urlUpdateTimer);
  const url = new URL(location);
  const isNewResult =
    state.directory.isDirectory && url.searchParams.get("result") !== state.video.key;
  if (isNewResult) url.searchParams.set("result", state.video.key);
  url.hash = getCurrentFrame();
  urlUpdateTimer = setTimeout(
    () => history.replaceState(null, "", url),
    isNewResult ? 0 : URL_UPDATE_DELAY_MS,
  );
});
