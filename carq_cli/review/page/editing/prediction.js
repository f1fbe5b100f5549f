// Requests to SAM: the drafts' masks, the frame's encoding, and the preview under the pointer.

import { postJson, RefusalError } from "../client/api.js";
import { Mask } from "../masks/mask.js";
import { showNotice } from "../panels/notices.js";
import { isReceivedDraft } from "../state/persistence.js";
import { state, updateState, watchState } from "../state/store.js";
import { hasSamePrompt, predictDraft } from "./draft_model.js";
import { storeDraft } from "./drafts.js";

/** A frame is encoded once it has been displayed this long, so that the first click is fast. */
const ENCODE_DELAY_MS = 200;
/** The preview is requested once the pointer has been still for this long. */
const PREVIEW_DELAY_MS = 90;
const RETRY_DELAY_MS = 1000;

let isPredicting = false;

/** Predict out-of-date drafts, one at a time. SAM corrects saved masks, so the queue goes first. */
async function predictDrafts() {
  const draft = state.drafts.findLast(
    (each) => each.isPredicting && (each === state.draft || !isReceivedDraft(each)),
  );
  if (!draft || isPredicting || state.queue.some((each) => each.resultKey === draft.resultKey))
    return;
  isPredicting = true;
  const predicted = await predictDraft(draft).catch(async (error) => {
    if (!state.syncError) showNotice(error.message, { className: "error" });
    if (error instanceof RefusalError) return { predictedMask: null };
    await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
  });
  isPredicting = false;
  const current = state.drafts.find(({ key }) => key === draft.key);
  if (predicted && current && hasSamePrompt(current, draft)) {
    storeDraft({ ...current, predictedMask: predicted.predictedMask, isPredicting: false });
  } else predictDrafts();
}

watchState(["drafts", "queue"], predictDrafts);

let encodeTimer = 0;
let isEncoding = false;
/** The JPEG of the frame that SAM encoded last */
let encodedJpeg = null;
/** A failure silently disables encoding. The first click repeats the error and reports it. */
let hasEncodingFailed = false;

async function encodeShownFrame() {
  const { shown, video, playing, tool, modelReady } = state;
  if (isEncoding || playing || tool !== "prompt" || !shown || shown.jpeg === encodedJpeg) return;
  if (hasEncodingFailed && !modelReady) return;
  isEncoding = true;
  hasEncodingFailed = await postJson(video.key, `frames/${shown.frame}/encode`).then(
    () => false,
    () => true,
  );
  [isEncoding, encodedJpeg] = [false, shown.jpeg];
  requestPreview();
  scheduleEncoding();
}

function scheduleEncoding() {
  clearTimeout(encodeTimer);
  encodeTimer = setTimeout(encodeShownFrame, ENCODE_DELAY_MS);
}

watchState(["shown", "playing", "tool"], scheduleEncoding);

let previewPoint = null;
let previewTimer = 0;
let isPreviewLoading = false;

async function requestPreview() {
  const [point, { shown, video }] = [previewPoint, state];
  if (!point || isPreviewLoading || hasEncodingFailed || shown?.jpeg !== encodedJpeg) return;
  isPreviewLoading = true;
  const body = { id: state.draft?.id, points: [[point.x, point.y, true]], hover: true };
  const reply = await postJson(video.key, `frames/${shown.frame}/predict`, body).catch(() => null);
  isPreviewLoading = false;
  if (point !== previewPoint) requestPreview();
  else updateState({ previewMask: reply?.mask ? Mask.fromCounts(reply.mask, video) : null });
}

/** Preview the mask that a click at the frame's `point` would give. Null removes the preview. */
export function setPreviewPoint(point) {
  clearTimeout(previewTimer);
  previewPoint = state.preferences.showPreview ? point : null;
  if (previewPoint) previewTimer = setTimeout(requestPreview, PREVIEW_DELAY_MS);
  if (!previewPoint || !state.previewMask?.contains(point)) updateState({ previewMask: null });
}

watchState(["shown", "tool", "draft"], () => setPreviewPoint(null));
