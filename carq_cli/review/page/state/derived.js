// The state's derived keys. Each derivation may use those before it.

import { isOverlapping } from "../util/math.js";
import { applyEntriesToLayers, applyEntriesToTracks } from "./optimistic.js";
import { getShownDraft, resolveTrackId } from "./selectors.js";
import { deriveState, state } from "./store.js";

deriveState(["createdIds"], () => {
  const resolveIds = (ids) => ids.map((id) => resolveTrackId(id));
  const resolveDraft = (draft) =>
    state.createdIds.has(draft.id) ? { ...draft, id: resolveTrackId(draft.id) } : draft;
  return {
    selection: resolveIds(state.selection),
    hiddenIds: resolveIds(state.hiddenIds),
    lockedIds: resolveIds(state.lockedIds),
    drafts: state.drafts.map(resolveDraft),
  };
});

deriveState(["result", "queue"], () => {
  if (!state.result) return {};
  const classColors = new Map(state.result.classes.map(({ name, color }) => [name, color]));
  const tracks = new Map();
  for (const track of state.result.tracks) {
    tracks.set(track.id, { ...track, classColor: classColors.get(track.name) });
  }
  applyEntriesToTracks(tracks, state.queue);
  return { tracks };
});

deriveState(["tracks", "selection"], () => {
  const selectedTracks = state.selection.flatMap((id) => state.tracks.get(id) ?? []);
  return { selectedTracks, picking: selectedTracks.length === 1 ? state.picking : null };
});

deriveState(["shown", "tracks", "appliedEntries", "hiddenIds"], () => {
  if (!state.shown) return { objects: [] };
  const objects = applyEntriesToLayers(state.shown, [...state.appliedEntries, ...state.queue])
    .filter(({ id, mask }) => state.tracks.has(id) && mask.extent)
    .map(({ id, mask }) => ({ track: state.tracks.get(id), mask, visibleMask: null }));
  const hiddenIds = new Set(state.hiddenIds);
  const paintedObjects = objects.filter(({ track }) => !hiddenIds.has(track.id));
  for (const [index, object] of paintedObjects.entries()) {
    object.visibleMask = paintedObjects
      .slice(index + 1)
      .filter(({ mask }) => isOverlapping(mask.extent.box, object.mask.extent.box))
      .reduce((visibleMask, { mask }) => visibleMask.fill(mask, false), object.mask);
  }
  return { objects };
});

deriveState(["drafts", "draftKey"], () => ({
  draft: state.drafts.find(({ key }) => key === state.draftKey) ?? null,
}));

// As a key of its own, this spares the lower canvas a repaint for each change of the draft.
deriveState(["draft", "shown", "gesture"], () => {
  const draft = getShownDraft();
  return { redrawnId: draft && (draft.marks.length || state.gesture) ? draft.id : null };
});
