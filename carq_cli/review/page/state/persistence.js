// Keeps unsent commands, drafts and view settings in the browser's storage, across reloads.

import { Mask } from "../masks/mask.js";
import { state, updateState, watchState } from "./store.js";

/** Includes the stored format's version. */
const KEY_PREFIX = "carq:1";
/** An entry's id is the time at which it was queued, in microseconds. */
const STALLED_ENTRY_AGE_MS = 3000;

/** By storage key: the version of each entry and draft that this tab last wrote or read */
let storedItems = new Map();
const receivedDrafts = new WeakSet();

const formatStorageKey = (...parts) => [KEY_PREFIX, state.directory.queueKey, ...parts].join(":");

function parseValue(text) {
  const reviveMask = (_, value) =>
    value?.counts && value.height ? Mask.fromCounts(value.counts, value) : value;
  return JSON.parse(text, reviveMask);
}

const readValue = (storage, key) => parseValue(storage.getItem(key));

/** Store `value`, and return whether the browser's quota allowed it. */
function writeValue(storage, key, value) {
  try {
    storage.setItem(key, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

const isInDirectory = ({ resultKey }) =>
  state.directory.results.some(({ key }) => key === resultKey);

/** Return the items of the list `name` that any tab has stored, oldest first. */
const readList = (name, shouldRead = () => true) =>
  Object.keys(localStorage)
    .filter((key) => key.startsWith(formatStorageKey(name, "")) && shouldRead(key))
    .sort()
    .map((key) => readValue(localStorage, key))
    .filter((item) => item && isInDirectory(item));

/** Return the queue entries and the drafts that have marks, by storage key, in that order. */
const collectUnsavedItems = () =>
  new Map([
    ...state.queue.map((entry) => [formatStorageKey("queue", entry.id), entry]),
    ...state.drafts.flatMap((draft) =>
      draft.marks.length ? [[formatStorageKey("drafts", draft.key), draft]] : [],
    ),
  ]);

/** Store each changed entry and draft under its own key, so that tabs do not overwrite others. */
function storeUnsavedItems() {
  const items = collectUnsavedItems();
  for (const key of storedItems.keys()) {
    if (items.has(key)) continue;
    localStorage.removeItem(key);
    storedItems.delete(key);
  }
  // Stop at the first failure: an entry that is stored without an earlier one would be misapplied.
  const isStored = [...items].every(
    ([key, item]) =>
      storedItems.get(key) === item ||
      (writeValue(localStorage, key, item) && storedItems.set(key, item)),
  );
  updateState({ hasStorageError: !isStored });
}

/** Apply another tab's change to the draft that has the storage `key`. */
function receiveDraft({ key }) {
  if (!key?.startsWith(formatStorageKey("drafts", ""))) return;
  const draft = readValue(localStorage, key);
  if (draft ? !isInDirectory(draft) : !storedItems.has(key)) return;
  const drafts = state.drafts.filter((each) => formatStorageKey("drafts", each.key) !== key);
  if (draft) {
    drafts.push(draft);
    storedItems.set(key, draft);
    receivedDrafts.add(draft);
  } else storedItems.delete(key);
  updateState({ drafts });
}

/** Return whether another tab made this version of `draft`. */
export const isReceivedDraft = (draft) => receivedDrafts.has(draft);

/** Queue the entries that another tab has not sent, because it was closed or its token expired. */
export function adoptStalledEntries() {
  const entries = readList("queue", (key) => !storedItems.has(key)).filter(
    ({ id }) => id / 1000 < Date.now() - STALLED_ENTRY_AGE_MS,
  );
  if (entries.length) {
    updateState({ queue: [...state.queue, ...entries].sort((a, b) => a.id - b.id) });
  }
}

/** Load the stored queue, drafts and preferences of `state.directory`, and keep storing them. */
export function startPersistence() {
  updateState({ queue: readList("queue"), drafts: readList("drafts") });
  storedItems = collectUnsavedItems();
  watchState(["queue", "drafts"], storeUnsavedItems);
  addEventListener("storage", receiveDraft);

  const preferencesKey = `${KEY_PREFIX}:preferences`;
  updateState({
    preferences: { ...state.preferences, ...readValue(localStorage, preferencesKey) },
  });
  watchState(["preferences"], () => writeValue(localStorage, preferencesKey, state.preferences));

  watchState(["position", "selection", "draftKey", "hiddenIds", "lockedIds"], () => {
    if (!state.video) return;
    const { position, selection, draftKey, hiddenIds, lockedIds } = state;
    const session = { position, selection, draftKey, hiddenIds, lockedIds };
    writeValue(sessionStorage, formatStorageKey("session", state.video.key), session);
  });
}

/** Return the position, selection, draft, and hidden and locked ids that this tab last had. */
export const readSession = (resultKey) => ({
  position: 0,
  selection: [],
  draftKey: null,
  hiddenIds: [],
  lockedIds: [],
  ...readValue(sessionStorage, formatStorageKey("session", resultKey)),
});

addEventListener("beforeunload", (event) => {
  if (state.hasStorageError) event.preventDefault();
});
