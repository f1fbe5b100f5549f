// The page's shared state. Each module watches the keys that it displays.

export const state = {
  // Loaded from the server
  /** name, isDirectory, queueKey, classNames, and `results` with key, name, done and doubtCount */
  directory: null,
  /** The open result's key, name, size, and each frame's `indices`, `times` and file `names` */
  video: null,
  /** The open result's revision, tracks and classes, as saved */
  result: null,
  /** The labels of the next undo and redo steps */
  undoLabel: null,
  redoLabel: null,
  /** All doubts, most severe first, or null until they are loaded */
  doubts: null,
  /** The unfinished and the recent background jobs, each with its `resultKey` */
  jobs: [],
  modelReady: false,
  /** The reason why requests are failing, or null */
  syncError: null,
  /** The displayed frame, which may lag behind `position`: position, frame, image and layers */
  shown: null,

  // Stored in the browser
  /** The queue entries that the server has not acknowledged, oldest first (client/queue.js) */
  queue: [],
  /** The unsaved masks of all results (editing/drafts.js) */
  drafts: [],
  hiddenIds: [],
  lockedIds: [],
  /** Whether the browser refused to store a queue entry or a draft */
  hasStorageError: false,
  preferences: {
    opacity: 0.4,
    showOutlines: true,
    showLabels: true,
    colorByClass: false,
    showPreview: true,
    brushSize: 12,
  },

  // Navigation and input
  /** The key of the result to open */
  resultKey: null,
  /** The requested frame's position in `video.indices`. A result may skip frames. */
  position: 0,
  playing: false,
  speed: 1,
  showMasks: true,
  /** Zoom relative to the fitted size, and the center's offset in frame pixels */
  view: { zoom: 1, x: 0, y: 0 },
  /** The range of positions that the timeline shows */
  span: { start: 0, length: 1 },
  /** The selected track ids, in the order of selection */
  selection: [],
  hoveredId: null,
  /** "merge" or "swap" while the user picks the second track of that edit */
  picking: null,
  /** The most recently visited doubt */
  doubt: null,
  /** "prompt", "brush", "eraser" or "polygon" */
  tool: "prompt",
  draftKey: null,
  /** During a drag: `marks` to show instead of the draft's, or a `mask` and its `dirtyBox` */
  gesture: null,
  /** The mask that a click at the pointer would give */
  previewMask: null,
  /** The visible list of the side panel */
  tab: "doubts",
  /** Acknowledged queue entries whose masks `shown` does not have yet */
  appliedEntries: [],
  /** The server's track id for each provisional id */
  createdIds: new Map(),

  // Derived (derived.js)
  /** By id: name, color, score, isThing, runs of [first, last], confirmed frames, attributes */
  tracks: new Map(),
  selectedTracks: [],
  /** The displayed frame's objects, bottom to top: track, mask, and visibleMask unless hidden */
  objects: [],
  /** The draft that is being edited */
  draft: null,
  /** The id of the track whose displayed mask is replaced by the draft's */
  redrawnId: null,
};

const [derivations, watchers] = [[], []];

/** Merge `compute()` into the state when any of `keys` changes, before any watcher runs. */
export function deriveState(keys, compute) {
  derivations.push({ keys, compute });
}

export function watchState(keys, callback) {
  watchers.push({ keys, callback });
}

export function updateState(changes) {
  const changedKeys = new Set();
  const hasChanged = (keys) => keys.some((key) => changedKeys.has(key));
  const assignValues = (values) => {
    for (const key of Object.keys(values)) if (state[key] !== values[key]) changedKeys.add(key);
    Object.assign(state, values);
  };
  assignValues(changes);
  for (const { keys, compute } of derivations) if (hasChanged(keys)) assignValues(compute());
  for (const { keys, callback } of watchers) if (hasChanged(keys)) callback();
}

export const updatePreferences = (changes) =>
  updateState({ preferences: { ...state.preferences, ...changes } });
