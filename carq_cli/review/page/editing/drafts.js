// The operations on drafts. Only saving or discarding removes a draft that has marks.

import { createUniqueId, enqueueCommand } from "../client/queue.js";
import { Mask } from "../masks/mask.js";
import { showNotice } from "../panels/notices.js";
import { NEW_TRACK_COLOR } from "../state/optimistic.js";
import {
  getCurrentFrame,
  getFramePosition,
  getShownDraft,
  getTrackColor,
  resolveTrackId,
} from "../state/selectors.js";
import { state, updateState, watchState } from "../state/store.js";
import { seekTo } from "../timeline/player.js";
import { createSetMaskCommand, replaceMarks } from "./draft_model.js";

/** By draft key: the earlier versions (`undo`) and the undone versions (`redo`) of that draft */
const histories = new Map();
/** The discarded `draft` that Undo restores, until an entry with a greater `id` is queued */
let lastDiscard = null;
/** The key of the draft to resume when its result has opened */
let awaitedDraftKey = null;
/** The class of the most recently added track, which the next one starts with */
let lastClassName = "";

function getHistory({ key }) {
  if (!histories.has(key)) histories.set(key, { undo: [], redo: [] });
  return histories.get(key);
}

export function getDraftColor({ id }) {
  const track = state.tracks.get(id);
  return track ? getTrackColor(track) : NEW_TRACK_COLOR;
}

/** Return the drafts that have marks, in all results. */
export const listUnsavedDrafts = () => state.drafts.filter(({ marks }) => marks.length);

/** Return the drafts with marks in the open result, except for the one that is being edited. */
export const listInactiveDrafts = () =>
  listUnsavedDrafts().filter((each) => each.resultKey === state.video.key && each !== state.draft);

/** Replace the draft that has the key of `draft`. */
export const storeDraft = (draft) =>
  updateState({ drafts: state.drafts.map((each) => (each.key === draft.key ? draft : each)) });

/** By command type: a function that returns each [old id, new id] that the command makes. */
const ID_CHANGE_LISTERS = {
  Split: ({ id }, provisionalId) => [[id, provisionalId]],
  Merge: ({ id, other_ids: otherIds }) => otherIds.map((otherId) => [otherId, id]),
  Swap: ({ id, other_id: otherId }) => [
    [id, otherId],
    [otherId, id],
  ],
};

/** Give each draft that is older than an applied queue entry the new id of its object. */
export function reassignDrafts({ id, resultKey, command }) {
  const changes = ID_CHANGE_LISTERS[command.type]?.(command, -id);
  if (!changes) return;
  const newIds = new Map(changes.map((pair) => pair.map((each) => resolveTrackId(each))));
  const isAffected = (draft) =>
    draft.resultKey === resultKey &&
    draft.key < id &&
    draft.frame >= (command.frame ?? 0) &&
    newIds.has(draft.id);
  const drafts = state.drafts.map((draft) =>
    isAffected(draft) ? { ...draft, id: newIds.get(draft.id) } : draft,
  );
  updateState({ drafts });
}

function activateDraft(draft) {
  const drafts = [...listUnsavedDrafts().filter(({ key }) => key !== draft.key), draft];
  const selection = draft.id === null ? [] : [draft.id];
  updateState({ drafts, draftKey: draft.key, selection, picking: null, showMasks: true });
}

/** Go to `draft` and continue editing it. If its track was deleted, it becomes a new object. */
export function resumeDraft(draft) {
  awaitedDraftKey = draft.resultKey === state.video.key ? null : draft.key;
  if (awaitedDraftKey) return updateState({ resultKey: draft.resultKey });
  seekTo(getFramePosition(draft.frame));
  activateDraft(state.tracks.has(draft.id) ? draft : { ...draft, id: null });
}

/** Start or continue a draft that corrects track `id` in `frame`. A null `id` adds a track. */
export function beginDraft(id, frame = getCurrentFrame()) {
  const existing = listUnsavedDrafts().find(
    (each) =>
      id !== null && each.id === id && each.frame === frame && each.resultKey === state.video.key,
  );
  const name =
    state.tracks.get(id)?.name ?? (state.draft?.id === null ? state.draft.name : lastClassName);
  const baseMask = new Mask([], state.video);
  updateState({ playing: false });
  activateDraft(
    existing ?? {
      key: createUniqueId(),
      resultKey: state.video.key,
      frame,
      id,
      name,
      baseMask,
      marks: [],
    },
  );
}

/** Return the latest saved draft of track `id` in `frame` whose result is not displayed yet. */
const findQueuedDraft = ({ resultKey, id, frame }) =>
  [...state.appliedEntries, ...state.queue].findLast(
    (entry) =>
      entry.resultKey === resultKey &&
      entry.draft?.frame === frame &&
      resolveTrackId(entry.draft.id ?? -entry.id) === id,
  )?.draft;

/** Return the draft that takes the next mark in the displayed frame, beginning one for `id`. */
export function prepareDraft(id) {
  if (!getShownDraft()) beginDraft(state.draft ? state.draft.id : id, state.shown.frame);
  const { key, id: trackId, marks } = state.draft;
  if (marks.length) return state.draft;
  const queuedDraft = findQueuedDraft(state.draft);
  const object = state.objects.find(({ track }) => track.id === trackId);
  // The displayed mask lacks the prompts that SAM has not answered, so the draft includes them.
  if (queuedDraft?.isPredicting) storeDraft({ ...queuedDraft, key, id: trackId });
  else if (object) storeDraft({ ...state.draft, baseMask: object.mask });
  return state.draft;
}

/** Set the draft's `marks`, as one undo step. */
export function setMarks(marks) {
  const history = getHistory(state.draft);
  history.undo.push(state.draft);
  history.redo = [];
  storeDraft(replaceMarks(state.draft, marks));
}

export const canStepDraft = (action) =>
  Boolean(state.draft) &&
  (getHistory(state.draft)[action].length > 0 ||
    (action === "undo" && state.draft.marks.length > 0));

/** Undo or redo, as `action` names, one change of the draft's marks. */
export function stepDraft(action) {
  const { draft } = state;
  const history = getHistory(draft);
  // A reload loses the history, and then Undo removes the last mark.
  const version = history[action].pop() ?? replaceMarks(draft, draft.marks.slice(0, -1));
  history[action === "undo" ? "redo" : "undo"].push(draft);
  seekTo(getFramePosition(draft.frame));
  storeDraft({ ...version, id: draft.id, name: draft.name });
}

export const getOpenPolygon = () => {
  const mark = getShownDraft()?.marks.at(-1);
  return mark?.isOpen ? mark : null;
};

/** Close the open polygon, or remove it if it has fewer than three vertices. */
export function closePolygon() {
  const polygon = getOpenPolygon();
  const closed = polygon.vertices.length < 3 ? [] : [{ ...polygon, isOpen: false }];
  setMarks([...state.draft.marks.slice(0, -1), ...closed]);
}

function removeActiveDraft(changes) {
  const drafts = state.drafts.filter((each) => each !== state.draft);
  updateState({ drafts, draftKey: null, ...changes });
}

export function discardDraft() {
  if (state.draft.marks.length) {
    lastDiscard = { draft: state.draft, id: createUniqueId() };
    showNotice("Discarded the mask. Undo restores it.");
  }
  removeActiveDraft();
}

export const hasDiscardedDraft = () => lastDiscard?.draft.resultKey === state.video.key;

export function restoreDiscardedDraft() {
  const { draft } = lastDiscard;
  lastDiscard = null;
  resumeDraft(draft);
}

/** Queue the draft's mask and, given the frame `range` {first, last}, a spread of it. */
export function saveDraft(range) {
  const { draft } = state;
  const parentId = enqueueCommand(createSetMaskCommand(draft), { draft });
  const id = draft.id ?? -parentId;
  if (range) enqueueCommand({ type: "Spread", id, frame: draft.frame, ...range }, { parentId });
  if (draft.id === null) lastClassName = draft.name;
  histories.delete(draft.key);
  removeActiveDraft({ selection: [id] });
}

/** Add `draft` back after the server refused it. It does not interrupt what the user is doing. */
export function restoreDraft(draft) {
  if (state.drafts.some(({ key }) => key === draft.key)) return;
  updateState({ drafts: [...state.drafts, { ...draft, id: resolveTrackId(draft.id) }] });
}

watchState(["queue"], () => {
  if (state.queue.at(-1)?.id > lastDiscard?.id) lastDiscard = null;
});

watchState(["video"], () => {
  const draft = state.drafts.find(({ key }) => key === awaitedDraftKey);
  if (draft?.resultKey === state.video.key) resumeDraft(draft);
});

// Another tab or an undo may delete the track that the draft corrects.
watchState(["tracks"], () => {
  const { draft, tracks } = state;
  if (draft && draft.id !== null && !tracks.has(draft.id)) storeDraft({ ...draft, id: null });
});
