// The table of commands, from which buttons, shortcuts and the shortcut list are generated.
//
// Of several commands that have the same shortcut, the first enabled one runs.

import { enqueueCommand } from "../client/queue.js";
import { openAttributeDialog } from "../dialogs/attribute.js";
import { openDetectDialog } from "../dialogs/detect.js";
import { openExportDialog } from "../dialogs/export.js";
import { openSpreadDialog } from "../dialogs/spread.js";
import {
  beginDraft,
  canStepDraft,
  closePolygon,
  discardDraft,
  getOpenPolygon,
  hasDiscardedDraft,
  restoreDiscardedDraft,
  resumeDraft,
  stepDraft,
} from "../editing/drafts.js";
import {
  canEditSelection,
  editTracks,
  listVisibleSelection,
  mergeSelection,
  splitSelected,
  spreadSelection,
  stepHistory,
  swapSelection,
  toggleOccluded,
} from "../editing/edits.js";
import { selectAllInFrame, selectTracks, toggleTrackFlag } from "../editing/selection.js";
import { goToNextDoubt, goToPreviousDoubt, hasDoubts } from "../panels/doubts.js";
import { canSaveDraft, focusDraftClass, hasDraftPixels, submitDraft } from "../panels/draft.js";
import { cancelJob, getRunningJob, isStoppable, stopJob } from "../panels/jobs.js";
import { beginPicking } from "../panels/object.js";
import { openRelativeResult, toggleDoneAndAdvance } from "../panels/results.js";
import { isBrushActive, scaleBrush } from "../stage/paint_tools.js";
import { selectTool } from "../stage/toolbar.js";
import { resetZoom, zoomBy } from "../stage/view.js";
import {
  getCurrentFrame,
  getFrameCount,
  getFramePosition,
  getFrameRange,
  getSelectedTrack,
} from "../state/selectors.js";
import { state, updateState } from "../state/store.js";
import { seekTo, stepFrames, togglePlayback } from "../timeline/player.js";
import { selectRelativeRow } from "../timeline/rows.js";
import { scaleSpan } from "../timeline/span.js";
import { $, focusInput } from "../util/dom.js";

const createCommand = (keys, title, run, isEnabled = () => true) => ({
  keys,
  title,
  run,
  isEnabled,
});

/** Create a command that also runs for the repeated key events of a held key. */
const createRepeatingCommand = (...parts) => ({ ...createCommand(...parts), repeats: true });

const hasSelection = () => state.selectedTracks.length > 0 && !state.draft;
const canEditOne = () => canEditSelection() && state.selectedTracks.length === 1;
const canEditVisible = () => canEditSelection() && listVisibleSelection().length > 0;
const isDirectory = () => state.directory.isDirectory;
const listTracksUpToHere = () =>
  state.selectedTracks.filter((track) => getFrameRange(track)[0] <= getCurrentFrame());
const listTracksFromHere = () =>
  state.selectedTracks.filter((track) => getCurrentFrame() <= getFrameRange(track)[1]);
const canSplit = () =>
  canEditOne() &&
  listTracksFromHere().length > 0 &&
  getFrameRange(getSelectedTrack())[0] < getCurrentFrame();
const canSpreadDraft = () => canSaveDraft() && hasDraftPixels();
const canSpread = () => getFrameCount() > 1 && (canSpreadDraft() || canEditVisible());

/** Return a function that seeks to the start (0) or end (1) of the selected track, or the video. */
const createSeekToEnd = (end) => () => {
  const track = getSelectedTrack();
  seekTo(track ? getFramePosition(getFrameRange(track)[end]) : end && Infinity);
};

/** Create the command that deletes the frames `getRange(frame)` of the tracks `listTracks()`. */
const createDeleteCommand = (key, title, getRange, listTracks) =>
  createCommand(
    [key],
    title,
    () => editTracks("Delete", getRange(getCurrentFrame()), listTracks()),
    () => canEditSelection() && listTracks().length > 0,
  );

/** Leave the innermost mode. Only a draft in the current frame is discarded. */
function leaveMode() {
  if (getOpenPolygon()) closePolygon();
  else if (state.draft?.frame === getCurrentFrame()) discardDraft();
  else if (state.draft || state.picking) selectTracks(state.selection);
  else selectTracks([]);
}

function undo() {
  if (canStepDraft("undo")) stepDraft("undo");
  else if (hasDiscardedDraft()) restoreDiscardedDraft();
  else if (state.draft) discardDraft();
  else stepHistory("Undo");
}

function addObject() {
  beginDraft(null);
  focusDraftClass();
}

export const COMMAND_GROUPS = {
  Draw: {
    prompt: createCommand(["V"], "Select, click and box", () => selectTool("prompt")),
    brush: createCommand(["B"], "Brush", () => selectTool("brush")),
    eraser: createCommand(["Shift+B"], "Eraser", () => selectTool("eraser")),
    polygon: createCommand(["P"], "Polygon", () => selectTool("polygon")),
    shrinkBrush: createRepeatingCommand(
      ["["],
      "Smaller brush",
      () => scaleBrush(1 / 1.2),
      isBrushActive,
    ),
    growBrush: createRepeatingCommand(["]"], "Larger brush", () => scaleBrush(1.2), isBrushActive),
    add: createCommand(["A"], "Add an object", addObject),
    fix: createCommand(
      ["F"],
      "Redraw the object here",
      () => beginDraft(getSelectedTrack().id),
      canEditOne,
    ),
    closePolygon: createCommand(["Enter"], "Close the polygon", closePolygon, getOpenPolygon),
    saveAndSpread: createCommand(
      ["Enter"],
      "Save and spread",
      () => submitDraft(getFrameCount() > 1 && hasDraftPixels() ? {} : null),
      canSaveDraft,
    ),
    saveFrame: createCommand(
      ["Shift+Enter"],
      "Save this frame only",
      () => submitDraft(null),
      canSaveDraft,
    ),
    escape: createCommand(["Escape"], "Discard or deselect", leaveMode),
    discard: createCommand([], "Discard the mask", discardDraft, () => state.draft),
    showDraft: createCommand(
      [],
      "Go to the mask",
      () => resumeDraft(state.draft),
      () => state.draft,
    ),
  },
  Spread: {
    spread: createCommand(
      ["T"],
      "Spread the mask both ways",
      () => spreadSelection({}),
      () => !state.draft && canSpread(),
    ),
    spreadRange: createCommand(
      ["Shift+T"],
      "Spread one way or over a range",
      openSpreadDialog,
      canSpread,
    ),
    findSimilar: createCommand(
      ["L"],
      "Find all like this",
      () => enqueueCommand({ type: "Find", id: getSelectedTrack().id }),
      () => hasSelection() && state.selectedTracks.length === 1,
    ),
    detect: createCommand(["D"], "Find objects automatically", openDetectDialog),
    cancel: createCommand(
      ["K"],
      "Cancel the running job",
      () => cancelJob(getRunningJob()),
      getRunningJob,
    ),
    stop: createCommand(
      ["Shift+K"],
      "Stop the job and keep its work",
      () => stopJob(getRunningJob()),
      () => isStoppable(getRunningJob()),
    ),
  },
  Edit: {
    rename: createCommand(["R"], "Rename", () => focusInput($("object-class")), canEditSelection),
    confirm: createCommand(
      ["C"],
      "Confirm this mask or absence",
      () => editTracks("Confirm", { frame: getCurrentFrame() }),
      canEditSelection,
    ),
    merge: createCommand(
      ["M"],
      "Merge with another",
      () => (canEditOne() ? beginPicking("merge") : mergeSelection()),
      () => canEditSelection() && state.tracks.size > 1,
    ),
    split: createCommand(["S"], "Split: a new id from here on", splitSelected, canSplit),
    swap: createCommand(
      ["Y"],
      "Swap two ids from here on",
      () => (canEditOne() ? beginPicking("swap") : swapSelection()),
      () => canEditSelection() && state.tracks.size > 1 && state.selectedTracks.length <= 2,
    ),
    raise: createCommand(
      ["PageUp"],
      "Raise above the others",
      () => editTracks("Raise"),
      canEditSelection,
    ),
    lower: createCommand(
      ["PageDown"],
      "Lower beneath the others",
      () => editTracks("Lower"),
      canEditSelection,
    ),
    attribute: createCommand(["U"], "Set an attribute", openAttributeDialog, canEditSelection),
    occluded: createCommand(
      ["O"],
      "Occluded in this frame, or not",
      toggleOccluded,
      canEditSelection,
    ),
    deleteHere: createDeleteCommand(
      "X",
      "Delete in this frame",
      (frame) => ({ first: frame, last: frame }),
      listVisibleSelection,
    ),
    deleteBefore: createDeleteCommand(
      "Q",
      "Delete up to this frame",
      (last) => ({ last }),
      listTracksUpToHere,
    ),
    deleteAfter: createDeleteCommand(
      "W",
      "Delete from this frame on",
      (first) => ({ first }),
      listTracksFromHere,
    ),
    delete: createCommand(
      ["Delete", "Backspace"],
      "Delete the object",
      () => editTracks("Delete"),
      canEditSelection,
    ),
    undo: createCommand(
      ["Ctrl+Z"],
      "Undo",
      undo,
      () => state.draft || hasDiscardedDraft() || state.undoLabel || state.queue.length,
    ),
    redo: createCommand(
      ["Ctrl+Shift+Z", "Ctrl+Y"],
      "Redo",
      () => (state.draft ? stepDraft("redo") : stepHistory("Redo")),
      () => (state.draft ? canStepDraft("redo") : state.redoLabel || state.queue.length),
    ),
  },
  Navigate: {
    play: createCommand(["Space"], "Play or pause", togglePlayback),
    back: createRepeatingCommand(["ArrowLeft"], "Previous frame", () => stepFrames(-1)),
    forward: createRepeatingCommand(["ArrowRight"], "Next frame", () => stepFrames(1)),
    backTen: createRepeatingCommand(["Shift+ArrowLeft"], "Ten frames back", () => stepFrames(-10)),
    forwardTen: createRepeatingCommand(["Shift+ArrowRight"], "Ten frames forward", () =>
      stepFrames(10),
    ),
    first: createCommand(["Home"], "Start of the object or video", createSeekToEnd(0)),
    last: createCommand(["End"], "End of the object or video", createSeekToEnd(1)),
    goTo: createCommand(["G"], "Go to a frame", () => focusInput($("frame"))),
    nextDoubt: createCommand(["N"], "Next doubt", goToNextDoubt, hasDoubts),
    previousDoubt: createCommand(["Shift+N"], "Previous doubt", goToPreviousDoubt, hasDoubts),
    above: createRepeatingCommand(["ArrowUp"], "Object above", () => selectRelativeRow(-1)),
    below: createRepeatingCommand(["ArrowDown"], "Object below", () => selectRelativeRow(1)),
    selectAll: createCommand(["Ctrl+A"], "Select all in this frame", selectAllInFrame),
    find: createCommand(["/"], "Find a class or an id", () => focusInput($("filter"))),
  },
  View: {
    masks: createCommand(["H"], "Hide or show masks", () =>
      updateState({ showMasks: !state.showMasks }),
    ),
    hide: createCommand(
      ["Shift+H"],
      "Hide or show the object",
      () => toggleTrackFlag("hiddenIds", state.selection),
      hasSelection,
    ),
    lock: createCommand(
      ["Shift+L"],
      "Lock or unlock the object",
      () => toggleTrackFlag("lockedIds", state.selection),
      hasSelection,
    ),
    zoomIn: createRepeatingCommand(["+", "="], "Zoom in", () => zoomBy(1.5)),
    zoomOut: createRepeatingCommand(["-"], "Zoom out", () => zoomBy(1 / 1.5)),
    fit: createCommand(["0"], "Fit the frame", resetZoom),
    narrow: createRepeatingCommand(["]"], "Zoom the timeline in", () => scaleSpan(1 / 2)),
    widen: createRepeatingCommand(["["], "Zoom the timeline out", () => scaleSpan(2)),
  },
  Results: {
    previousResult: createRepeatingCommand(
      [","],
      "Previous result",
      () => openRelativeResult(-1),
      isDirectory,
    ),
    nextResult: createRepeatingCommand(
      ["."],
      "Next result",
      () => openRelativeResult(1),
      isDirectory,
    ),
    done: createCommand(["Shift+D"], "Mark as done, and go on", toggleDoneAndAdvance, isDirectory),
    sidebar: createCommand([], "Hide or show the results", () =>
      $("results").toggleAttribute("hidden"),
    ),
    export: createCommand(["E"], "Export", openExportDialog),
    keys: createCommand(["?"], "This list", () => $("keys-dialog").showModal()),
  },
};

export const COMMANDS = Object.assign({}, ...Object.values(COMMAND_GROUPS));
