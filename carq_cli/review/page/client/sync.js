// The synchronization loop: it sends the queue, then loads what changed on the server.
//
// A reply and the result that it produced enter the state together, so that no edit is shown twice
// or disappears in between. Another tab or `carq edit` may also change the result.

import { reassignDrafts, restoreDraft } from "../editing/drafts.js";
import { showError, showNotice } from "../panels/notices.js";
import { adoptStalledEntries, readSession, startPersistence } from "../state/persistence.js";
import {
  getCurrentFrame,
  getFrameCount,
  getFramePosition,
  isJobUnfinished,
} from "../state/selectors.js";
import { state, updateState, watchState } from "../state/store.js";
import { ConnectionError, getJson } from "./api.js";
import { sendEntry } from "./queue.js";

const IDLE_POLL_MS = 1000;
const JOB_POLL_MS = 250;

/** By entry id: the replies that are not in the state yet */
const replies = new Map();
/** The frame in the URL's fragment, until the first result opens */
let initialFrame = location.hash ? Number(location.hash.slice(1)) : null;
let wakeLoop = () => {};
let isWakeRequested = false;

function collectCreatedIds() {
  const pairs = [...replies].flatMap(([id, { created }]) =>
    created[0] ? [[-id, created[0]]] : [],
  );
  return pairs.length ? new Map([...state.createdIds, ...pairs]) : state.createdIds;
}

/** Send the queue in order. Return the first error. It defers the later entries of that result. */
async function sendQueue() {
  const errors = new Map();
  const findUnsentEntry = () =>
    state.queue.find(({ id, resultKey }) => !replies.has(id) && !errors.has(resultKey));
  for (let entry = findUnsentEntry(); entry; entry = findUnsentEntry()) {
    const parentReply = replies.get(entry.parentId);
    try {
      const isOrphan = parentReply?.ok === false;
      replies.set(entry.id, isOrphan ? parentReply : await sendEntry(entry, collectCreatedIds()));
    } catch (error) {
      errors.set(entry.resultKey, error);
    }
  }
  return errors.values().next().value;
}

/** Return the state changes that reset the page for `video`, a newly opened result. */
function createOpeningChanges(video) {
  const session = readSession(video.key);
  const frame = initialFrame ?? video.indices[session.position] ?? 0;
  initialFrame = null;
  const position = getFramePosition(frame, video);
  const view = { zoom: 1, x: 0, y: 0 };
  return { ...session, position, view, shown: null, doubts: null, doubt: null, picking: null };
}

/** Return the jobs in `status` of the result `key`, and those of other results that had any. */
async function fetchJobs(key, status) {
  const activeKeys = [
    ...state.jobs.filter(isJobUnfinished),
    ...state.queue.filter(({ id }) => replies.get(id)?.job),
  ].map(({ resultKey }) => resultKey);
  const jobs = [];
  for (const resultKey of new Set([...activeKeys, key])) {
    const reply =
      resultKey === key ? status : await getJson(resultKey, "status").catch(() => ({ jobs: [] }));
    jobs.push(...reply.jobs.map((job) => ({ ...job, resultKey })));
  }
  return jobs;
}

/** Return the state changes that bring the result `key` up to date. */
async function fetchResultChanges(key) {
  const status = await getJson(key, "status");
  const { revision, modelReady, undo, redo } = status;
  const changes = { modelReady, undoLabel: undo, redoLabel: redo };
  const jobs = await fetchJobs(key, status);
  if (JSON.stringify(jobs) !== JSON.stringify(state.jobs)) changes.jobs = jobs;
  const fetchVideo = async () => ({ ...(await getJson(key, "video")), key });

  if (key !== state.video?.key) {
    const [result, video] = await Promise.all([getJson(key, "result"), fetchVideo()]);
    return { ...changes, ...createOpeningChanges(video), result, video, playing: false };
  }
  if (revision === state.result.revision) return changes;
  changes.result = await getJson(key, "result");
  if (changes.result.frames === getFrameCount()) return changes;
  const video = await fetchVideo();
  return {
    ...changes,
    video,
    position: getFramePosition(getCurrentFrame(), video),
    playing: false,
  };
}

/** Apply `changes` and the replies to the state, and report each reply. */
function commitReplies(changes) {
  const entries = state.queue.filter(({ id }) => replies.has(id));
  if (!entries.length) return updateState(changes);
  const editedEntries = changes.result ? entries.filter(({ id }) => replies.get(id).ok) : [];
  updateState({
    ...changes,
    queue: state.queue.filter(({ id }) => !replies.has(id)),
    appliedEntries: [...state.appliedEntries, ...editedEntries],
    createdIds: collectCreatedIds(),
  });
  for (const entry of entries) {
    const { ok, message, job } = replies.get(entry.id);
    if (!ok) showError({ message });
    else if (!job && message) showNotice(message);
    if (ok) reassignDrafts(entry);
    else if (entry.draft) restoreDraft(entry.draft);
  }
  replies.clear();
}

async function synchronize() {
  if (!state.syncError) adoptStalledEntries();
  const sendError = await sendQueue();
  const key = state.resultKey;
  try {
    const changes = await fetchResultChanges(key);
    commitReplies({ ...changes, syncError: sendError?.message ?? null });
  } catch (error) {
    if (error instanceof ConnectionError || !state.video || key === state.video.key) throw error;
    // The requested result cannot be opened, so the page stays on the open one.
    showError(error);
    if (state.resultKey === key) updateState({ resultKey: state.video.key });
  }
}

async function loadDirectory() {
  const directory = await getJson();
  const urlKey = new URLSearchParams(location.search).get("result");
  const { results } = directory;
  const result = results.find(({ key }) => key === urlKey) ?? results.find(({ error }) => !error);
  updateState({ directory, resultKey: (result ?? results[0]).key });
  startPersistence();
}

export async function runSyncLoop() {
  while (true) {
    isWakeRequested = false;
    try {
      if (!state.directory) await loadDirectory();
      await synchronize();
    } catch (error) {
      updateState({ syncError: error.message });
    }
    if (isWakeRequested && !state.syncError) continue;
    await new Promise((resolve) => {
      wakeLoop = resolve;
      setTimeout(resolve, state.jobs.some(isJobUnfinished) ? JOB_POLL_MS : IDLE_POLL_MS);
    });
  }
}

watchState(["queue", "resultKey"], () => {
  isWakeRequested = state.queue.length > 0 || state.resultKey !== state.video?.key;
  if (isWakeRequested) wakeLoop();
});
