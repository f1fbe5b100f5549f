// HTTP requests to the server. Each one carries the token from the page's URL.

const token = new URLSearchParams(location.search).get("token");

/** The server refused a request as invalid, so repeating it cannot succeed. */
export class RefusalError extends Error {}

export class ConnectionError extends Error {}

/** Return the URL of `path` in the API of the result `resultKey`, or of the directory. */
export function createApiUrl(resultKey, path) {
  const url = new URL(resultKey ? `api/results/${resultKey}/${path}` : "api/results", location);
  url.searchParams.set("token", token);
  return url;
}

/** Return the response for `path`. Throw the server's message if the status is an error. */
export async function sendRequest(resultKey, path, options) {
  const response = await fetch(createApiUrl(resultKey, path), options).catch(() => {
    throw new ConnectionError("carq review is not reachable. If it has stopped, start it again.");
  });
  if (response.ok) return response;
  throw new (response.status === 400 ? RefusalError : Error)(await response.text());
}

export const getJson = async (resultKey, path) => (await sendRequest(resultKey, path)).json();

export async function postJson(resultKey, path, body = {}, signal = null) {
  const headers = { "Content-Type": "application/json" };
  const options = { method: "POST", headers, body: JSON.stringify(body), signal };
  return (await sendRequest(resultKey, path, options)).json();
}
