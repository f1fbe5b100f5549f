// Updates `state.shown` to follow `state.position`, and prefetches the neighboring frames.

import { Mask } from "../masks/mask.js";
import { showError } from "../panels/notices.js";
import { getFrameCount } from "../state/selectors.js";
import { state, updateState, watchState } from "../state/store.js";
import { getJson, sendRequest } from "./api.js";

const PREFETCH_FRAME_COUNT = 12;
// A video decodes only forward from a keyframe, so earlier frames are fetched in ascending blocks.
const BLOCK_FRAME_COUNT = 24;
const MAX_CACHED_FRAMES = 200;

/** By position: a JPEG blob, or the error from fetching it */
let imageCache = new Map();
/** By position: each track's id and RLE mask, bottom to top, or the error */
let maskCache = new Map();
let isFetching = false;
let isDecoding = false;

const isFetched = (position) => imageCache.has(position) && maskCache.has(position);

function findNextPositionToFetch() {
  const { position, playing, speed } = state;
  const stride = playing ? Math.ceil(speed) : 1;
  const start = position - (position % stride);
  const positions = Array.from({ length: PREFETCH_FRAME_COUNT }, (_, i) => start + i * stride);
  if (!playing) {
    const first = Math.max(Math.floor(position / BLOCK_FRAME_COUNT) - 1, 0) * BLOCK_FRAME_COUNT;
    positions.splice(3, 0, ...Array.from({ length: position - first }, (_, i) => first + i));
  }
  return positions.find((each) => each < getFrameCount() && !isFetched(each));
}

/** Cache the `count` items of `load()` from position `start`, and evict the farthest entries. */
async function fillCache(cache, start, count, load) {
  const loaded = await load().catch((error) => Array(count).fill(error));
  for (let i = 0; i < count; i++) cache.set(start + i, loaded[i] ?? []);
  const getDistance = (each) => Math.abs(each - state.position);
  const nearestFirst = [...cache.keys()].sort((a, b) => getDistance(a) - getDistance(b));
  for (const position of nearestFirst.slice(MAX_CACHED_FRAMES)) cache.delete(position);
}

function fetchFrame(position) {
  const { key, indices } = state.video;
  const start = position - (position % BLOCK_FRAME_COUNT);
  const imagePath = `frames/${indices[position]}/image`;
  const loadImage = async () => [await (await sendRequest(key, imagePath)).blob()];
  return Promise.all([
    imageCache.has(position) || fillCache(imageCache, position, 1, loadImage),
    maskCache.has(position) ||
      fillCache(maskCache, start, BLOCK_FRAME_COUNT, () =>
        getJson(key, `masks/${start}-${start + BLOCK_FRAME_COUNT}`),
      ),
  ]);
}

/** Fetch one frame at a time and choose the next afterwards, so that scrubbing builds no queue. */
async function fetchMissingFrames() {
  if (isFetching) return;
  isFetching = true;
  for (
    let position = findNextPositionToFetch();
    position !== undefined;
    position = findNextPositionToFetch()
  ) {
    const isNeededNow = position <= state.position && state.position - position < state.speed;
    await fetchFrame(position);
    // A late frame is still closer to the requested position than the displayed frame is.
    displayFrame(isNeededNow && !isFetched(state.position) ? position : state.position);
  }
  isFetching = false;
}

async function displayFrame(position) {
  const [jpeg, encodedLayers] = [imageCache.get(position), maskCache.get(position)];
  const { shown: previous, video, result } = state;
  const isSameImage = previous?.jpeg === jpeg;
  if (
    isDecoding ||
    !isFetched(position) ||
    (isSameImage && previous.encodedLayers === encodedLayers)
  )
    return;
  isDecoding = true;
  const error = [jpeg, encodedLayers].find((part) => part instanceof Error);
  if (error && !state.syncError) showError(error);
  let image = isSameImage ? previous.image : null;
  if (!image && jpeg instanceof Blob) image = await createImageBitmap(jpeg);
  const layers = (Array.isArray(encodedLayers) ? encodedLayers : []).map(({ id, mask }) => ({
    id,
    mask: Mask.fromCounts(mask, video),
  }));
  if (video === state.video) {
    const frame = video.indices[position];
    const shown = { position, frame, image, layers, jpeg, encodedLayers };
    const isUpToDate = result === state.result && state.appliedEntries.length > 0;
    updateState({ shown, appliedEntries: isUpToDate ? [] : state.appliedEntries });
    if (!isSameImage) previous?.image?.close();
  }
  isDecoding = false;
  displayFrame(state.position);
}

watchState(["video"], () => {
  imageCache = new Map();
});

watchState(["result"], () => {
  maskCache = new Map();
});

// After a reconnection, the requests that failed are repeated.
watchState(["syncError"], () => {
  for (const cache of state.syncError ? [] : [imageCache, maskCache]) {
    for (const [position, value] of cache) if (value instanceof Error) cache.delete(position);
  }
});

watchState(["result", "position", "playing", "syncError"], () => {
  if (!state.video) return;
  displayFrame(state.position);
  fetchMissingFrames();
});
