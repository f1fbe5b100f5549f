// Turns the user's actions on the selected tracks into queued commands.

import { enqueueCommand } from "../client/queue.js";
import { showError } from "../panels/notices.js";
import {
  getAttributeValue,
  getCurrentFrame,
  getSelectedTrack,
  isVisibleInFrame,
} from "../state/selectors.js";
import { state, updateState } from "../state/store.js";

/** Return whether there is a selection without locked tracks, and no draft is being edited. */
export const canEditSelection = () =>
  !state.draft &&
  state.selectedTracks.length > 0 &&
  !state.selectedTracks.some(({ id }) => state.lockedIds.includes(id));

export const listVisibleSelection = () =>
  state.selectedTracks.filter((track) => isVisibleInFrame(track, getCurrentFrame()));

/** Queue the edit `type` with `fields` for each of `tracks`, as one undo step. */
export function editTracks(type, fields, tracks = state.selectedTracks) {
  const commands = tracks.map(({ id }) => ({ type, id, ...fields }));
  return enqueueCommand(commands.length === 1 ? commands[0] : { type: "Batch", commands });
}

/** Split the selected track at the current frame, and select its second part. */
export function splitSelected() {
  updateState({ selection: [-editTracks("Split", { frame: getCurrentFrame() })] });
}

/** Merge the other selected tracks into the one that was selected first. */
export function mergeSelection() {
  const [id, ...otherIds] = state.selectedTracks.map((track) => track.id);
  enqueueCommand({ type: "Merge", id, other_ids: otherIds });
}

export function swapSelection() {
  const [{ id }, other] = state.selectedTracks;
  enqueueCommand({ type: "Swap", id, other_id: other.id, frame: getCurrentFrame() });
}

/** Apply `edit`, "merge" or "swap", to the selected track and track `otherId`. */
export function applyPairEdit(edit, otherId) {
  const { id } = getSelectedTrack();
  if (!state.tracks.has(otherId) || otherId === id) {
    return showError({ message: `There is no other object with the id ${otherId}.` });
  }
  if (state.lockedIds.includes(otherId))
    return showError({ message: `Object ${otherId} is locked.` });
  updateState({ selection: [id, otherId] });
  (edit === "merge" ? mergeSelection : swapSelection)();
  updateState({ selection: [id] });
}

export function toggleOccluded() {
  const frame = getCurrentFrame();
  const isOccluded = getAttributeValue(getSelectedTrack(), "occluded", frame) === "true";
  const value = isOccluded ? "" : "true";
  editTracks("SetAttribute", { key: "occluded", value, first: frame, last: frame });
}

/** Queue a spread of each selected mask in the current frame, over `range` {first, last}. */
export function spreadSelection(range) {
  for (const { id } of listVisibleSelection()) {
    enqueueCommand({ type: "Spread", id, frame: getCurrentFrame(), ...range });
  }
}

/** Queue "Undo" or "Redo". With `revision`, the server refuses to undo an unseen edit. */
export function stepHistory(type, fields) {
  // If the server refuses the queued edit that an Undo is meant for, no earlier edit is undone.
  const previous = state.queue.findLast(({ resultKey }) => resultKey === state.video.key);
  const parentId = type === "Undo" && previous?.command.type !== "Undo" ? previous?.id : undefined;
  enqueueCommand({ type, revision: state.result.revision, ...fields }, { parentId });
}
