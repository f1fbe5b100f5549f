// The inspector's panels for the selected tracks, and for an empty selection.

import { enqueueCommand } from "../client/queue.js";
import { applyPairEdit, canEditSelection, editTracks } from "../editing/edits.js";
import {
  getFrameRange,
  getSelectedTrack,
  getTrackColor,
  resolveTrackId,
} from "../state/selectors.js";
import { state, updateState, watchState } from "../state/store.js";
import { $, createElement, createSpan, focusInput, handleSubmit } from "../util/dom.js";
import { formatCount, formatFrameRange, formatTrackTitle } from "../util/format.js";
import { createIconButton } from "../util/icons.js";
import { getMergeCandidateId } from "./doubts.js";

const PICKING_TEXTS = {
  merge: [
    "Merge",
    "Click the other object, in any frame or in a list. This one keeps its id and class.",
  ],
  swap: ["Swap", "Click the other object. The two exchange their ids from this frame on."],
};

const classInput = $("object-class");

/** Start picking the second track of `edit`, which is "merge" or "swap". */
export function beginPicking(edit) {
  updateState({ picking: edit });
  $("other-id").value = (edit === "merge" && getMergeCandidateId()) || "";
  focusInput($("other-id"));
}

function formatDetails(track) {
  const details = [track.runs.length ? formatFrameRange(...getFrameRange(track)) : "in no frame"];
  if (track.runs.length > 1) details.push(formatCount(track.runs.length - 1, "gap"));
  details.push(`score ${track.score.toFixed(2)}`);
  if (state.lockedIds.includes(track.id)) details.push("locked");
  return details.join(" · ");
}

function createAttributeChips(track) {
  const wholeTrackValues = Object.entries(track.attributes).map(([key, value]) => [
    key,
    null,
    null,
    value,
  ]);
  return [...wholeTrackValues, ...track.attribute_ranges].map(([key, first, last, value]) => {
    const text = `${key} = ${value || "(unset)"}`;
    const onclick = () => editTracks("SetAttribute", { key, value: "", first, last });
    const button = createIconButton("close", `Remove ${text}`, {
      onclick,
      disabled: !canEditSelection(),
    });
    const range = first === null ? "" : formatFrameRange(first, last);
    return createSpan(
      "chip",
      createSpan("name", text),
      createSpan("muted", range),
      value ? button : "",
    );
  });
}

function showObjectPanel(track) {
  const { selectedTracks: tracks, picking } = state;
  const isSingle = tracks.length === 1;
  $("object").style.setProperty("--color", isSingle ? getTrackColor(track) : "#fff");
  $("object-title").textContent = isSingle
    ? formatTrackTitle(track)
    : formatCount(tracks.length, "object");
  $("object-details").textContent = isSingle
    ? formatDetails(track)
    : tracks.map(formatTrackTitle).join(", ");
  $("attributes").replaceChildren(...(isSingle ? createAttributeChips(track) : []));
  $("object-actions").hidden = Boolean(picking);
  $("pick").hidden = !picking;
  if (picking) [$("pick-submit").textContent, $("pick-hint").textContent] = PICKING_TEXTS[picking];
  for (const control of $("rename").elements) control.disabled = !canEditSelection();
}

watchState(["draft", "selectedTracks", "picking", "lockedIds", "preferences"], () => {
  const track = getSelectedTrack();
  $("object").hidden = Boolean(state.draft) || !track;
  $("idle").hidden = Boolean(state.draft || track || !state.video);
  if (track) showObjectPanel(track);
  $("idle-title").textContent = state.tracks.size
    ? "Nothing is selected"
    : "Nothing is labelled yet";
  $("detect-button").hidden = state.tracks.size > 0;
});

let namedTrackId;

// Text that is being typed stays, even while the server assigns the selected track's id.
watchState(["selectedTracks"], () => {
  const track = getSelectedTrack();
  if (track?.id !== resolveTrackId(namedTrackId)) classInput.blur();
  namedTrackId = track?.id;
  if (document.activeElement !== classInput) classInput.value = track?.name ?? "";
});

classInput.onkeydown = ({ key }) => {
  if (key === "Escape") classInput.value = getSelectedTrack().name;
};

watchState(["result"], () => {
  const names = [...state.directory.classNames, ...state.result.classes.map(({ name }) => name)];
  const options = [...new Set(names)].map((value) => createElement("option", { value }));
  $("class-names").replaceChildren(...options);
});

handleSubmit($("rename"), (_, submitter) => {
  const name = classInput.value.trim();
  if (submitter.value !== "all") editTracks("Rename", { name });
  else enqueueCommand({ type: "RenameClass", old_name: getSelectedTrack().name, name });
});

handleSubmit($("pick"), () => applyPairEdit(state.picking, Number($("other-id").value)));
