// The span: the range of frame positions that the timeline shows.

import { getFrameCount } from "../state/selectors.js";
import { state, updateState, watchState } from "../state/store.js";
import { clamp } from "../util/math.js";

const MIN_SPAN_FRAMES = 20;
/** In a longer span, most tracks' bars would be too short to see. */
const MAX_INITIAL_SPAN_FRAMES = 3000;

function setSpan(start, requestedLength) {
  const length = Math.min(requestedLength, getFrameCount());
  updateState({ span: { start: clamp(start, 0, getFrameCount() - length), length } });
}

/** Multiply the span's length by `factor`, keeping the position `anchor` fixed. */
export function scaleSpan(factor, anchor = state.position + 0.5) {
  const { start, length } = state.span;
  const nextLength = Math.min(Math.max(length * factor, MIN_SPAN_FRAMES), getFrameCount());
  setSpan(anchor - ((anchor - start) * nextLength) / length, nextLength);
}

export const scrollSpan = (fraction) =>
  setSpan(state.span.start + fraction * state.span.length, state.span.length);

/** Convert a frame position to a fraction of the timeline's width, 0 to 1 inside the span. */
export const positionToFraction = (position) => (position - state.span.start) / state.span.length;

export const fractionToPosition = (fraction) => state.span.start + fraction * state.span.length;

watchState(["video"], () => setSpan(0, MAX_INITIAL_SPAN_FRAMES));

watchState(["video", "position"], () => {
  const fraction = positionToFraction(state.position + 0.5);
  if (fraction < 0 || fraction > 1) scrollSpan(fraction - (state.playing ? 0.05 : 0.5));
});
