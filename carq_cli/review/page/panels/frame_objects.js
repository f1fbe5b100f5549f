// The list of the displayed frame's objects, topmost first, with hiding, locking and selection.

import { pickTrack, selectTracks, toggleTrackFlag } from "../editing/selection.js";
import { getSelectedTrack, getTrackColor, isSelected } from "../state/selectors.js";
import { state, updateState, watchState } from "../state/store.js";
import { $, createElement, createSpan, createSwatch } from "../util/dom.js";
import { formatCount, formatTrackTitle } from "../util/format.js";
import { createIconButton } from "../util/icons.js";
import { VirtualList } from "../util/virtual_list.js";

/** Create the button that toggles `track` in `state[key]`. `icons` are for off and on. */
function createFlagButton(track, key, verb, icons) {
  const isSet = state[key].includes(track.id);
  const title = `${verb} ${formatTrackTitle(track)}`;
  return createIconButton(icons[Number(isSet)], title, { value: key, ariaPressed: isSet });
}

const list = new VirtualList($("object-list"), 28, (track) =>
  createElement(
    "div",
    { className: "frame-object", ariaCurrent: isSelected(track.id) },
    createSwatch(getTrackColor(track)),
    createSpan("name grow", formatTrackTitle(track)),
    createFlagButton(track, "lockedIds", "Lock", ["unlock", "lock"]),
    createFlagButton(track, "hiddenIds", "Hide", ["eye", "eyeOff"]),
  ),
);

list.addItemListener("click", ({ id }, { target, shiftKey, ctrlKey, metaKey }) => {
  const flagKey = target.closest("button")?.value;
  if (flagKey) return toggleTrackFlag(flagKey, isSelected(id) ? state.selection : [id]);
  const ids = list.items.map((track) => track.id);
  const [from, to] = [ids.indexOf(getSelectedTrack()?.id), ids.indexOf(id)];
  if (shiftKey && from >= 0) selectTracks(ids.slice(Math.min(from, to), Math.max(from, to) + 1));
  else pickTrack(id, ctrlKey || metaKey);
});
list.addItemListener("pointermove", ({ id }) => updateState({ hoveredId: id }));
list.scroller.onpointerleave = () => updateState({ hoveredId: null });

$("show-all").onclick = () => updateState({ hiddenIds: [] });

watchState(["objects", "selectedTracks", "lockedIds", "preferences", "tab"], () => {
  if (state.tab !== "objects") return;
  list.setItems(state.objects.map(({ track }) => track).reverse());
  $("object-summary").textContent = `${formatCount(list.items.length, "object")} in this frame`;
  $("show-all").hidden = state.hiddenIds.length === 0;
});

watchState(["selection"], () => list.scrollToItem(({ id }) => id === getSelectedTrack()?.id));
