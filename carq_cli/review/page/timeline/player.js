// Seeking and playback, and their controls.

import { getCurrentFrame, getFrameCount, getFramePosition } from "../state/selectors.js";
import { state, updateState, watchState } from "../state/store.js";
import { $ } from "../util/dom.js";
import { formatNumber } from "../util/format.js";
import { setIcon } from "../util/icons.js";
import { clamp, findFloorIndex } from "../util/math.js";

export function seekTo(position) {
  updateState({ position: clamp(position, 0, getFrameCount() - 1), playing: false });
}

export const stepFrames = (count) => seekTo(state.position + count);

export function togglePlayback() {
  if (state.playing) seekTo(state.shown?.position ?? state.position);
  else updateState({ playing: true, position: state.position % Math.max(getFrameCount() - 1, 1) });
}

let animationFrameId = 0;

/** Playback follows the wall clock, and drops frames that arrive late. */
watchState(["playing", "speed"], () => {
  cancelAnimationFrame(animationFrameId);
  if (!state.playing) return;
  const { times } = state.video;
  const [startSeconds, startTimestamp] = [times[state.position], performance.now()];
  const stride = Math.ceil(state.speed);
  animationFrameId = requestAnimationFrame(function advancePlayback() {
    const duePosition = findFloorIndex(
      times,
      startSeconds + ((performance.now() - startTimestamp) / 1000) * state.speed,
    );
    if (duePosition === times.length - 1) return seekTo(duePosition);
    updateState({ position: Math.max(duePosition - (duePosition % stride), state.position) });
    animationFrameId = requestAnimationFrame(advancePlayback);
  });
});

/** Format `seconds` as [H:]MM:SS.ss. */
function formatTimestamp(seconds) {
  return new Date(seconds * 1000)
    .toISOString()
    .slice(11, 22)
    .replace(/^00:|^0/, "");
}

function showPosition() {
  if (document.activeElement !== $("frame")) $("frame").value = getCurrentFrame();
  $("scrubber").value = state.position;
  const { names, times } = state.video;
  $("time").textContent = $("time").title =
    names?.[state.position] ?? formatTimestamp(times[state.position]);
}

watchState(["video"], () => {
  const last = state.video.indices.at(-1);
  document.body.classList.toggle("still", getFrameCount() === 1);
  $("scrubber").max = getFrameCount() - 1;
  $("last").textContent = `/ ${formatNumber(last)}`;
  $("frame").style.setProperty("--digits", String(last).length);
});
watchState(["video", "position"], showPosition);
watchState(["playing"], () => setIcon($("play"), state.playing ? "pause" : "play"));

$("scrubber").oninput = ({ target }) => seekTo(target.valueAsNumber);
$("speed").onchange = ({ target }) => updateState({ speed: Number(target.value) });
$("frame").onfocus = ({ target }) => target.select();
$("frame").onblur = showPosition;
$("frame").onkeydown = ({ key, target }) => key === "Enter" && target.blur();
$("frame").onchange = ({ target }) => {
  const frame = Number(target.value.replaceAll(",", ""));
  if (target.value.trim() && Number.isFinite(frame)) seekTo(getFramePosition(frame));
};
