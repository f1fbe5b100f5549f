// The command queue. Every change to a result passes through it, in the order of the user's input.
//
// An entry has an `id`, a `resultKey` and a `command`. The server applies each id once, so an entry
// can be resent until it is acknowledged. An entry may have the `parentId` of an entry without
// which it must not run. If it has a `draft`, the command that is sent is made from that draft.

import { createSaveCommand, predictDraft } from "../editing/draft_model.js";
import { state, updateState } from "../state/store.js";
import { postJson, RefusalError } from "./api.js";

const COMMAND_TIMEOUT_MS = 60_000;

let lastId = 0;
const sentIds = new Set();

/** Return whether this tab sent the entry whose id, as the server spells it, is `id`. */
export const isOwnEntry = (id) => sentIds.has(id);

/** Return an integer that is greater than all earlier ones, and differs between tabs. */
export function createUniqueId() {
  lastId = Math.max(Date.now() * 1000 + Math.floor(Math.random() * 1000), lastId + 1);
  return lastId;
}

/** Queue `command` for the open result, with the entry's other `fields`. Return the entry's id. */
export function enqueueCommand(command, fields) {
  const entry = { id: createUniqueId(), resultKey: state.video.key, command, ...fields };
  updateState({ queue: [...state.queue, entry] });
  return entry.id;
}

/** Return `command` with each provisional track id as a reference to the entry that creates it. */
const referenceProvisionalIds = (command) =>
  JSON.parse(JSON.stringify(command), (_, value) =>
    typeof value === "number" && value < 0 ? { created_by: String(-value) } : value,
  );

/** Send `entry`, and return the server's reply. Throw if the entry must be sent again later. */
export async function sendEntry({ id, resultKey, command, draft }, createdIds) {
  try {
    // A draft can be saved before SAM has answered its last click.
    const finalDraft = draft?.isPredicting ? await predictDraft(draft, createdIds) : draft;
    const finalCommand = finalDraft ? createSaveCommand(finalDraft) : command;
    const body = { id: String(id), command: referenceProvisionalIds(finalCommand) };
    sentIds.add(body.id);
    return await postJson(resultKey, "commands", body, AbortSignal.timeout(COMMAND_TIMEOUT_MS));
  } catch (error) {
    if (error instanceof RefusalError) return { ok: false, message: error.message, created: [] };
    throw error;
  }
}
