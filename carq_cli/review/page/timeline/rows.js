// The timeline's rows, one for each track, with a bar for each run of frames.

import { pickTrack } from "../editing/selection.js";
import {
  getCurrentFrame,
  getFramePosition,
  getFrameRange,
  getSelectedTrack,
  getTrackColor,
  isSelected,
  isVisibleInFrame,
} from "../state/selectors.js";
import { state, updateState, watchState } from "../state/store.js";
import { createRedrawScheduler, getThemeValue } from "../util/canvas.js";
import { $, createElement, createSpan, createSwatch } from "../util/dom.js";
import { formatCount, formatNumber, formatTrackId, formatTrackTitle } from "../util/format.js";
import { clamp } from "../util/math.js";
import { VirtualList } from "../util/virtual_list.js";
import { seekTo } from "./player.js";
import { getPointerFraction, startScrubbing } from "./ruler.js";
import { fractionToPosition, positionToFraction, scaleSpan, scrollSpan } from "./span.js";

const ROW_HEIGHT_PIXELS = 24;

const scroller = $("rows");
const list = new VirtualList(scroller, ROW_HEIGHT_PIXELS, (track) => {
  const label = createElement(
    "div",
    { className: "label" },
    createSwatch(getTrackColor(track)),
    createElement("span", { className: "name", title: track.name }, track.name),
    " ",
    createSpan("muted", formatTrackId(track.id)),
  );
  return createElement("div", { className: "track-row", ariaCurrent: isSelected(track.id) }, label);
});

/** List the tracks that match the search or, without one, that intersect the span. */
function refreshRows() {
  if (!state.video) return;
  const { indices } = state.video;
  const query = $("filter").value.trim().toLowerCase();
  const [from, to] = [0, 1].map(
    (fraction) => indices[Math.floor(fractionToPosition(fraction))] ?? Infinity,
  );
  const tracks = [...state.tracks.values()].filter((track) => {
    if (query) return formatTrackTitle(track).toLowerCase().includes(query);
    const [first, last] = getFrameRange(track);
    return (first <= to && last >= from) || isSelected(track.id);
  });
  const totalText = formatCount(state.tracks.size, "object");
  $("filter").placeholder =
    tracks.length < state.tracks.size
      ? `${formatNumber(tracks.length)} of ${totalText}`
      : `Find in ${totalText}`;
  list.setItems(tracks);
  repaintBars();
}

function paintRow(context, track, centerY, width) {
  const getFrameX = (frame, offset) =>
    clamp(positionToFraction(getFramePosition(frame) + offset) * width, -9, width + 9);
  const paintBars = (ranges, top, height, minWidth) => {
    context.beginPath();
    for (const [first, last] of ranges) {
      const left = getFrameX(first, 0);
      context.roundRect(left, top, Math.max(getFrameX(last, 1) - left, minWidth), height, 3);
    }
    context.fill();
  };
  const surfaceColor = getThemeValue("--surface");
  const opacityPercent = isSelected(track.id) ? 100 : 65;
  const color = getTrackColor(track);
  context.fillStyle = `color-mix(in srgb, ${color} ${opacityPercent}%, ${surfaceColor})`;
  if (track.runs.length) paintBars([getFrameRange(track)], centerY - 0.5, 1, 0);
  paintBars(track.runs, centerY - 5, 10, 2);
  Object.assign(context, { fillStyle: "#fff", strokeStyle: surfaceColor });
  const attributeRanges = track.attribute_ranges.map(([, first, last]) => [first, last]);
  paintBars(attributeRanges, centerY + 7, 2, 2);
  for (const x of new Set(track.confirmed.map((frame) => Math.round(getFrameX(frame, 0.5))))) {
    const diamond = new Path2D(`M${x} ${centerY - 6}l6 6l-6 6l-6 -6z`);
    context.fill(diamond);
    context.stroke(diamond);
  }
}

const repaintBars = createRedrawScheduler($("bars"), (context, [, , width]) => {
  const [start, end] = list.getVisibleRange();
  for (let row = start; row < end; row++) {
    const centerY = (row + 0.5) * ROW_HEIGHT_PIXELS - scroller.scrollTop + 1;
    paintRow(context, list.items[row], centerY, width);
  }
});

/** Pick `track`, and seek to its first frame unless it is visible in the current frame. */
function goToTrack(track, isAdditive = false) {
  const shouldSeek = !state.picking && !isAdditive && !isVisibleInFrame(track, getCurrentFrame());
  if (shouldSeek) seekTo(getFramePosition(getFrameRange(track)[0]));
  pickTrack(track.id, isAdditive);
}

/** Select the row `offset` below the selected one. While picking, only propose it as the other. */
export function selectRelativeRow(offset) {
  const selectedId = getSelectedTrack()?.id;
  const currentId = (state.picking && Number($("other-id").value)) || selectedId;
  let row = list.items.findIndex(({ id }) => id === currentId) + offset;
  if (list.items[row]?.id === selectedId) row += offset;
  const track = list.items[currentId === undefined ? 0 : row];
  if (!track) return;
  if (!state.picking) return goToTrack(track);
  $("other-id").value = track.id;
  updateState({ hoveredId: track.id });
  list.scrollToItem((each) => each === track);
}

list.addItemListener("pointerdown", (track, event) => {
  if (event.button !== 0) return;
  const isAdditive = event.shiftKey || event.ctrlKey || event.metaKey;
  if (getPointerFraction(event) < 0) goToTrack(track, isAdditive);
  else pickTrack(track.id, isAdditive);
});
scroller.addEventListener("pointerdown", (event) => {
  const fraction = getPointerFraction(event);
  if (event.button === 0 && fraction >= 0 && fraction <= 1) startScrubbing(event);
});
list.addItemListener("pointermove", ({ id }) => updateState({ hoveredId: id }));
scroller.onpointerleave = () => updateState({ hoveredId: null });
scroller.onscroll = () => repaintBars();

$("timeline").onwheel = (event) => {
  const { deltaX, deltaY } = event;
  if (event.shiftKey || Math.abs(deltaX) > Math.abs(deltaY)) scrollSpan((deltaX || deltaY) / 1000);
  else if (event.ctrlKey || event.metaKey || event.target === $("ruler")) {
    scaleSpan(Math.exp(deltaY / 300), fractionToPosition(getPointerFraction(event)));
  } else return;
  event.preventDefault();
};

$("filter").oninput = refreshRows;
$("filter").onkeydown = ({ key, target }) => {
  if (key !== "Enter" || !list.items.length) return;
  const track = list.items.find(({ id }) => id === Number(target.value)) ?? list.items[0];
  target.value = "";
  target.blur();
  goToTrack(track);
};

watchState(["selectedTracks", "span", "preferences"], refreshRows);
watchState(["selection"], () => list.scrollToItem(({ id }) => id === getSelectedTrack()?.id));
