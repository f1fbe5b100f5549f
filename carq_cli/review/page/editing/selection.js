// Selecting, hiding and locking tracks.

import { getSelectedTrack } from "../state/selectors.js";
import { state, updateState } from "../state/store.js";
import { applyPairEdit } from "./edits.js";

/** Select the tracks `ids`. A draft that is being edited is kept, to be resumed later. */
export const selectTracks = (ids) => updateState({ selection: ids, picking: null, draftKey: null });

/**
 * Handle a click on track `id`, or on no track if it is null.
 *
 * It completes a merge or a swap, toggles `id` in the selection if `isAdditive`, or selects it.
 */
export function pickTrack(id, isAdditive = false) {
  if (state.picking) {
    if (id !== null && id !== getSelectedTrack().id) applyPairEdit(state.picking, id);
  } else if (!isAdditive) selectTracks(id === null ? [] : [id]);
  else if (id !== null) selectTracks(toggleIds(state.selection, [id]));
}

/** Return `list` without `ids` if it has them all, or else with them all. */
function toggleIds(list, ids) {
  const others = list.filter((id) => !ids.includes(id));
  return ids.every((id) => list.includes(id)) ? others : [...others, ...ids];
}

/** Toggle the tracks `ids` in `state[key]`, which is `hiddenIds` or `lockedIds`. */
export const toggleTrackFlag = (key, ids) => updateState({ [key]: toggleIds(state[key], ids) });

export const selectAllInFrame = () =>
  selectTracks(state.objects.filter(isPickable).map(({ track }) => track.id));

/** Return whether a click on the image can select `object`. */
export const isPickable = ({ track, visibleMask }) =>
  state.showMasks && visibleMask !== null && !state.lockedIds.includes(track.id);
