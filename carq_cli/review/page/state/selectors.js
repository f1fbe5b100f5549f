// Read-only queries of the state.

import { findFloorIndex } from "../util/math.js";
import { state } from "./store.js";

export const getFramePosition = (frame, video = state.video) =>
  findFloorIndex(video.indices, frame);

export const getFrameCount = () => state.video.indices.length;

export const getCurrentFrame = () => state.video.indices[state.position];

/** Return the most recently selected track. */
export const getSelectedTrack = () => state.selectedTracks.at(-1);

export const isSelected = (id) => state.selectedTracks.some((track) => track.id === id);

export const getFrameRange = ({ runs }) => (runs.length ? [runs[0][0], runs.at(-1)[1]] : [0, 0]);

export const isVisibleInFrame = (track, frame) =>
  track.runs.some(([first, last]) => first <= frame && frame <= last);

export const getTrackColor = (track) =>
  (state.preferences.colorByClass && track.classColor) || track.color;

/** Return the value of attribute `key` of `track` in `frame`, or "" if it is unset. */
export function getAttributeValue(track, key, frame) {
  const range = track.attribute_ranges.find(
    ([rangeKey, first, last]) => rangeKey === key && first <= frame && frame <= last,
  );
  return range?.[3] ?? track.attributes[key] ?? "";
}

/** Return the server's id for `id`, if `id` is provisional and its track has been created. */
export const resolveTrackId = (id, createdIds = state.createdIds) => createdIds.get(id) ?? id;

export const isJobUnfinished = ({ status }) => status === "queued" || status === "running";

/** Return the draft that is being edited, if it is in the displayed frame. */
export const getShownDraft = () => (state.draft?.frame === state.shown?.frame ? state.draft : null);
