// Optimistic updates: the effect of queued commands on the tracks and the displayed masks.
//
// They let the next command address a track that the server has not created yet. Such a track has
// a provisional id, which is the negated id of the queue entry that creates it.

import { Mask } from "../masks/mask.js";
import { resolveTrackId } from "./selectors.js";
import { state } from "./store.js";

export const NEW_TRACK_COLOR = "#4f6ef7";

const NEW_TRACK = {
  color: NEW_TRACK_COLOR,
  score: 1,
  isThing: true,
  runs: [],
  confirmed: [],
  attributes: {},
  attribute_ranges: [],
};

const clipRuns = (runs, from, to) =>
  runs
    .map(([first, last]) => [Math.max(first, from), Math.min(last, to)])
    .filter(([first, last]) => first <= last);

const removeRange = (runs, first, last) => [
  ...clipRuns(runs, 0, first - 1),
  ...clipRuns(runs, last + 1, Infinity),
];

const sortRuns = (runs) => runs.toSorted(([a], [b]) => a - b);

/** By command type: a function that updates the Map `tracks`. `track` has the command's `id`. */
const TRACK_UPDATERS = {
  Rename: (tracks, track, { name }) => tracks.set(track.id, { ...track, name }),
  SetMask(tracks, track, { frame }) {
    const runs = sortRuns([...removeRange(track.runs, frame, frame), [frame, frame]]);
    tracks.set(track.id, { ...track, runs });
  },
  Split(tracks, track, { frame, newId }) {
    tracks.set(track.id, { ...track, runs: clipRuns(track.runs, 0, frame - 1) });
    const runs = clipRuns(track.runs, frame, Infinity);
    tracks.set(newId, { ...track, id: newId, runs, confirmed: [] });
  },
  Merge(tracks, track, { otherIds }) {
    const runs = [track.id, ...otherIds].flatMap((id) => tracks.get(id)?.runs ?? []);
    tracks.set(track.id, { ...track, runs: sortRuns(runs) });
    for (const id of otherIds) tracks.delete(id);
  },
  Delete(tracks, track, { first = 0, last = Infinity }) {
    const runs = removeRange(track.runs, first, last);
    if (runs.length) tracks.set(track.id, { ...track, runs });
    else tracks.delete(track.id);
  },
};

const replaceLayerIds = (layers, oldIds, id) =>
  layers.map((layer) => (oldIds.includes(layer.id) ? { ...layer, id } : layer));

/** By command type: a function that returns the updated `layers` of `shownFrame`. */
const LAYER_UPDATERS = {
  SetMask(layers, shownFrame, { id, newId, frame, counts }) {
    if (frame !== shownFrame) return layers;
    const layer = { id: id ?? newId, mask: Mask.fromCounts(counts ?? "", state.video) };
    const index = layers.findIndex((each) => each.id === layer.id);
    return index < 0 ? [...layers, layer] : layers.with(index, layer);
  },
  Split: (layers, shownFrame, { id, newId, frame }) =>
    shownFrame < frame ? layers : replaceLayerIds(layers, [id], newId),
  Merge: (layers, _, { id, otherIds }) => replaceLayerIds(layers, otherIds, id),
  Delete: (layers, shownFrame, { id, first = 0, last = Infinity }) =>
    layers.filter((layer) => layer.id !== id || shownFrame < first || last < shownFrame),
};

/** Return the edits of the queue `entries` in the open result, with resolved track ids. */
function listEdits(entries) {
  const remainingEntries = [];
  for (const entry of entries.filter(({ resultKey }) => resultKey === state.video.key)) {
    if (entry.command.type === "Undo") remainingEntries.pop();
    else remainingEntries.push(entry);
  }
  return remainingEntries.flatMap(({ id, command }) =>
    (command.commands ?? [command]).map((edit) => ({
      ...edit,
      id: resolveTrackId(edit.id),
      otherIds: edit.other_ids?.map((otherId) => resolveTrackId(otherId)),
      newId: resolveTrackId(-id),
    })),
  );
}

/** Apply the queue `entries` to the Map `tracks`. */
export function applyEntriesToTracks(tracks, entries) {
  for (const edit of listEdits(entries)) {
    const track =
      edit.id === null ? { ...NEW_TRACK, id: edit.newId, name: edit.name } : tracks.get(edit.id);
    if (track) TRACK_UPDATERS[edit.type]?.(tracks, track, edit);
  }
}

/** Return the layers of the frame `shown` after the queue `entries`. */
export const applyEntriesToLayers = (shown, entries) =>
  listEdits(entries).reduce(
    (layers, edit) => LAYER_UPDATERS[edit.type]?.(layers, shown.frame, edit) ?? layers,
    shown.layers,
  );
