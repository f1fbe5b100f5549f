// Loads slow data beside the synchronization loop, so that no edit waits for it.

import { state } from "../state/store.js";
import { getJson } from "./api.js";

const RETRY_DELAY_MS = 2000;

/**
 * Return a function that requests `path` of the open result and passes the JSON to `onLoad`.
 *
 * One request runs at a time. It is repeated until it succeeds for the current `state.result`.
 */
export function createLatestLoader(path, onLoad) {
  let isLoading = false;
  return async () => {
    if (isLoading || !state.result) return;
    isLoading = true;
    for (let loadedResult = null; loadedResult !== state.result;) {
      const { result, video } = state;
      const data = await getJson(video.key, path).catch(() => null);
      if (data) loadedResult = result;
      else await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
      if (data && result === state.result) onLoad(data);
    }
    isLoading = false;
  };
}
