// The server's background jobs: their progress, their controls and their outcome.

import { createApiUrl } from "../client/api.js";
import { enqueueCommand, isOwnEntry } from "../client/queue.js";
import { isJobUnfinished } from "../state/selectors.js";
import { state, watchState } from "../state/store.js";
import { $, createElement, createSpan } from "../util/dom.js";
import { formatNumber } from "../util/format.js";
import { showError, showNotice } from "./notices.js";

/** By job id: its row in the list, while it is unfinished */
const rows = new Map();
const reportedIds = new Set();

/** Return the oldest unfinished job, which is the one that runs. */
export const getRunningJob = () => state.jobs.find(isJobUnfinished);

export const isStoppable = (job) =>
  job?.status === "running" && ["Spread", "Find"].includes(job.command.type);

export const cancelJob = ({ id, resultKey }) =>
  enqueueCommand({ type: "CancelJob", job: id }, { resultKey });

export const stopJob = ({ id, resultKey }) =>
  enqueueCommand({ type: "StopJob", job: id }, { resultKey });

const createButton = (text, onclick) =>
  createElement("button", { className: "small", onclick }, text);

function createJobRow(job) {
  const row = createElement(
    "div",
    { className: "job" },
    createSpan("row", createSpan("name grow", job.title), createSpan("muted")),
    createElement("progress", { ariaLabel: job.title }),
    createButton("Stop and keep", () => stopJob(job)),
    createButton("Cancel", () => cancelJob(job)),
  );
  $("jobs").append(row);
  return row;
}

function showProgress(job) {
  if (!rows.has(job.id)) rows.set(job.id, createJobRow(job));
  const [heading, progress, stopButton] = rows.get(job.id).children;
  const { status, done, total } = job;
  const countText = total ? `${formatNumber(done)} of ${formatNumber(total)} frames` : "";
  heading.lastChild.textContent = status === "queued" ? "Queued" : countText;
  progress.hidden = status === "queued";
  if (total) progress.value = done / total;
  else progress.removeAttribute("value");
  stopButton.hidden = !isStoppable(job);
}

/** An edit that failed is reported even if no page was open then, because its work is missing. */
const shouldReportOutcome = ({ id, status, command }) =>
  rows.has(id) || isOwnEntry(id) || (status === "failed" && command.type !== "Export");

function reportOutcome(job) {
  const { id, resultKey, status, message, command, download, conflict } = job;
  if (status === "failed") {
    const overwrite = () => enqueueCommand({ ...command, overwrite: true }, { resultKey });
    const error = { message: `${job.title} failed: ${message}` };
    return showError(error, conflict ? createButton("Overwrite", overwrite) : null);
  }
  if (!download)
    return showNotice(message, { persistent: status === "done" && command.type === "Export" });
  const href = createApiUrl(resultKey, `jobs/${id}/download`);
  if (isOwnEntry(id)) createElement("a", { href, download }).click();
  showNotice(message, {
    persistent: true,
    action: createElement("a", { href, download }, download),
  });
}

watchState(["jobs"], () => {
  for (const job of state.jobs) {
    if (isJobUnfinished(job)) showProgress(job);
    else if (shouldReportOutcome(job) && !reportedIds.has(job.id)) {
      reportedIds.add(job.id);
      reportOutcome(job);
    }
  }
  for (const [id, row] of rows) {
    if (state.jobs.some((job) => job.id === id && isJobUnfinished(job))) continue;
    row.remove();
    rows.delete(id);
  }
});
