// A draft is an unsaved mask of one object in one frame, as an immutable value:
//
//   key, resultKey, frame
//   id             the track that it corrects, or null for a new track of class `name`
//   baseMask       the track's mask when the draft began
//   marks          the user's input, oldest first. Each has `inside` and one of:
//                    `point` or `box`        a prompt for SAM
//                    `pixels`                a brush stroke, as a Mask
//                    `vertices`, `isOpen`    a polygon
//   predictedMask  SAM's mask for the prompts. `isPredicting` is set while it is out of date.
//
// Strokes and polygons apply on top of SAM's mask, so a further click never undoes them.

import { postJson } from "../client/api.js";
import { Mask } from "../masks/mask.js";
import { rasterizePolygon } from "../masks/rasterize.js";
import { resolveTrackId } from "../state/selectors.js";

/** By mark: the latest `input` mask that it was applied to, and the `output` */
const markCache = new WeakMap();

function applyMark(input, mark) {
  if (!mark.pixels && !mark.vertices) return input;
  if (markCache.get(mark)?.input !== input) {
    const pixels = mark.pixels ?? rasterizePolygon(mark.vertices, input);
    markCache.set(mark, { input, output: input.fill(pixels, mark.inside) });
  }
  return markCache.get(mark).output;
}

/** Return the mask of `draft`, or what it would be with other `marks`. */
export const computeDraftMask = (draft, marks = draft.marks) =>
  marks.reduce(applyMark, draft.predictedMask ?? draft.baseMask);

/** Return the prompt for SAM in `draft`, or null if it defines no object. */
function createPrompt({ id, marks }) {
  const box = marks.find((mark) => mark.box)?.box;
  const points = marks.flatMap(({ point, inside }) => (point ? [[point.x, point.y, inside]] : []));
  // Negative clicks alone define no object, but they can trim an existing mask.
  const isDefined = box || points.some(([, , inside]) => inside || id !== null);
  return isDefined ? { box, points } : null;
}

export const hasSamePrompt = (a, b) =>
  JSON.stringify(createPrompt(a)) === JSON.stringify(createPrompt(b));

/** Return `draft` with `marks`, and flagged for prediction if they change its prompt. */
export function replaceMarks(draft, marks) {
  const changed = { ...draft, marks };
  if (!createPrompt(changed)) return { ...changed, predictedMask: null, isPredicting: false };
  return hasSamePrompt(draft, changed) ? changed : { ...changed, isPredicting: true };
}

/** Return `draft` with SAM's mask for its prompt. `createdIds` resolves a provisional track id. */
export async function predictDraft(draft, createdIds) {
  const body = { id: resolveTrackId(draft.id, createdIds), ...createPrompt(draft) };
  const { mask } = await postJson(draft.resultKey, `frames/${draft.frame}/predict`, body);
  const predictedMask = Mask.fromCounts(mask ?? "", draft.baseMask);
  return { ...draft, predictedMask, isPredicting: false };
}

/** Return the command that stores the current pixels of `draft`. */
export function createSetMaskCommand(draft) {
  const { id, frame, name } = draft;
  const mask = computeDraftMask(draft);
  return { type: "SetMask", id, frame, name: name.trim(), counts: mask.area ? mask.counts : null };
}

/**
 * Return the command that saves `draft`, whose prediction must be up to date.
 *
 * The server orders layers differently for SAM's masks, which yield to confirmed and small objects,
 * and for painted ones, which do not.
 */
export function createSaveCommand(draft) {
  const paintCommand = createSetMaskCommand(draft);
  const isPainted = draft.marks.some(
    ({ inside, pixels, vertices }) => inside && (pixels || vertices),
  );
  if (isPainted || !createPrompt(draft) || !paintCommand.counts) return paintCommand;
  const { id, frame, name } = paintCommand;
  const prompt = { id: id ?? 0, frame, mask: computeDraftMask(draft), ...createPrompt(draft) };
  return id === null ? { type: "Add", name, prompts: [prompt] } : { type: "Fix", prompt };
}
