// The export dialog. An export is a queued command, so it includes every earlier edit.

import { getJson } from "../client/api.js";
import { enqueueCommand } from "../client/queue.js";
import { listUnsavedDrafts } from "../editing/drafts.js";
import { state } from "../state/store.js";
import { $, createElement, createSpan, handleDialogSubmit } from "../util/dom.js";
import { formatCount } from "../util/format.js";

const fields = $("export-dialog").firstElementChild.elements;
/** The directory that the dialog last proposed. One that the user typed is not replaced. */
let defaultDirectory = "";

const listClassBoxes = () => [...$("export-classes").querySelectorAll("input")];

function updateFields() {
  const { drops, splits } = state.video.formats[fields.format.value];
  const draftCount = listUnsavedDrafts().length;
  $("export-notes").textContent = [
    drops ? `This format drops ${drops}.` : "",
    draftCount ? `The export omits ${formatCount(draftCount, "unsaved mask")}.` : "",
  ]
    .join(" ")
    .trim();
  fields.val.closest("label").hidden = !splits;
  const boxes = listClassBoxes();
  boxes[0]?.setCustomValidity(boxes.some((box) => box.checked) ? "" : "Select at least one class.");
}

/** List the classes of the open result's tracks and `otherNames`. Unchecked ones stay unchecked. */
function showClasses(otherNames) {
  const excludedNames = listClassBoxes().flatMap((box) => (box.checked ? [] : box.value));
  const names = new Set([...otherNames, ...[...state.tracks.values()].map(({ name }) => name)]);
  const labels = [...names].sort().map((value) => {
    const checked = !excludedNames.includes(value);
    const box = createElement("input", { type: "checkbox", value, checked });
    return createElement("label", {}, box, createSpan("name", value));
  });
  $("export-classes").replaceChildren(...labels);
  updateFields();
}

export function openExportDialog() {
  const { formats, exportDirectory } = state.video;
  if (!fields.format.length) {
    fields.format.append(...Object.keys(formats).map((name) => createElement("option", {}, name)));
  }
  if (fields.directory.value === defaultDirectory) fields.directory.value = exportDirectory;
  defaultDirectory = exportDirectory;
  fields.overwrite.checked = false;
  showClasses(state.directory.isDirectory ? state.directory.classNames : []);
  // The other results' classes may have changed. Offline, the known ones stay.
  if (state.directory.isDirectory)
    getJson().then(
      ({ classNames }) => showClasses(classNames),
      () => {},
    );
  $("export-dialog").showModal();
}

$("export-dialog").onchange = updateFields;

handleDialogSubmit($("export-dialog"), (_, submitter) => {
  const boxes = listClassBoxes();
  const classes = boxes.flatMap((box) => (box.checked ? box.value : []));
  const { splits } = state.video.formats[fields.format.value];
  enqueueCommand({
    type: "Export",
    format: fields.format.value,
    stride: fields.stride.valueAsNumber,
    val: (splits && fields.val.valueAsNumber / 100) || null,
    classes: classes.length < boxes.length ? classes : undefined,
    all_results: (state.directory.isDirectory && fields.allResults.checked) || undefined,
    directory: fields.directory.value.trim(),
    overwrite: fields.overwrite.checked,
    download: submitter.value === "download",
  });
});
