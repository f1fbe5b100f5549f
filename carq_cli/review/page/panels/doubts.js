// The list of doubts, most severe first, and navigation through it.

import { createLatestLoader } from "../client/latest_loader.js";
import { selectTracks } from "../editing/selection.js";
import { revealBox } from "../stage/view.js";
import { getFramePosition, getSelectedTrack, getTrackColor } from "../state/selectors.js";
import { state, updateState, watchState } from "../state/store.js";
import { seekTo } from "../timeline/player.js";
import { $, createElement, createSpan, createSwatch } from "../util/dom.js";
import { formatFrameRange, formatNumber, formatTrackTitle } from "../util/format.js";
import { VirtualList } from "../util/virtual_list.js";
import { showNotice } from "./notices.js";

/** The keys of the visited doubts. An edit reorders the list, so indices would be invalid. */
const visitedKeys = new Set();

const getDoubtKey = ({ kind, frame, ids }) => `${state.video.key} ${kind} ${frame} ${ids}`;
const isVisited = (doubt) => visitedKeys.has(getDoubtKey(doubt));
const isCurrent = (doubt) =>
  state.doubt !== null && getDoubtKey(doubt) === getDoubtKey(state.doubt);

const list = new VirtualList($("doubt-list"), 64, (doubt) => {
  const track = state.tracks.get(doubt.id);
  const className = isVisited(doubt) ? "doubt visited" : "doubt";
  return createElement(
    "div",
    { className, ariaCurrent: isCurrent(doubt), title: doubt.text },
    createSwatch(getTrackColor(track)),
    createElement("b", { className: "name" }, formatTrackTitle(track)),
    createSpan("muted", formatFrameRange(doubt.frame, doubt.frame)),
    createSpan("description muted", doubt.text),
  );
});

function goToDoubt(doubt) {
  visitedKeys.add(getDoubtKey(doubt));
  seekTo(getFramePosition(doubt.frame));
  selectTracks([doubt.id]);
  const hiddenIds = state.hiddenIds.filter((id) => !doubt.ids.includes(id));
  updateState({ doubt, hiddenIds, showMasks: true, tab: "doubts" });
  if (doubt.box) revealBox(doubt.box);
  list.scrollToItem(isCurrent);
}

export const hasDoubts = () => list.items.length > 0;

/** Go to the next doubt or, if an edit resolved the current one, to the first unvisited doubt. */
export function goToNextDoubt() {
  const index = list.items.findIndex(isCurrent);
  const next = index < 0 ? list.items.find((doubt) => !isVisited(doubt)) : list.items[index + 1];
  if (next) return goToDoubt(next);
  visitedKeys.clear();
  updateState({ doubt: null });
  showNotice("That was the last doubt.");
}

export function goToPreviousDoubt() {
  const index = list.items.findIndex(isCurrent);
  const previous = index < 0 ? list.items.findLast(isVisited) : list.items[index - 1];
  if (previous) goToDoubt(previous);
}

/** Return the track that the current doubt proposes to merge with the selected one, if any. */
export function getMergeCandidateId() {
  const { kind, ids } = list.items.find(isCurrent) ?? {};
  const { id } = getSelectedTrack();
  const isProposal = (kind === "break" || kind === "duplicate") && ids.includes(id);
  return isProposal ? ids.find((otherId) => otherId !== id) : null;
}

list.addItemListener("click", goToDoubt);

watchState(
  ["result"],
  createLatestLoader("doubts", ({ doubts }) => updateState({ doubts })),
);

watchState(["doubts", "tracks", "doubt", "preferences"], () => {
  const doubts = (state.doubts ?? []).filter(({ id }) => state.tracks.has(id));
  list.setItems(doubts);
  $("doubt-count").textContent = doubts.length ? formatNumber(doubts.length) : "";
  $("doubt-summary").textContent =
    state.doubts === null
      ? "Looking…"
      : doubts.length
        ? "Most severe first"
        : "Nothing looks doubtful";
});
