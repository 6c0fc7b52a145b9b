// The REST API. Every URL is relative to the page, so that a proxy may put a prefix before it.
import { noteServiceTime } from "./clock.js";
import { parseExactly } from "./json.js";
import { queryString } from "./router.js";
import { session, signOut } from "./session.js";
import { createStore } from "./store.js";

const UNREACHABLE = { message: "The service does not answer.", code: "unreachable" };
const PATIENCE_MS = 15_000;

export const isReachable = createStore(true);

export class ApiError extends Error {
  constructor({ message, code, param, fixes = [] }, status = 0) {
    super(message);
    Object.assign(this, { code, param, fixes, status });
  }
}

/** Parses the error in a response's text. A proxy's own errors are not in the API's shape. */
function errorFrom(status, text) {
  try {
    return new ApiError(JSON.parse(text).error, status);
  } catch {
    const isDown = status === 0 || status >= 502;
    return new ApiError(isDown ? UNREACHABLE : { message: `The answer was ${status}.` }, status);
  }
}

function failure(status, text, key) {
  const error = errorFrom(status, text);
  isReachable.set(error.code !== UNREACHABLE.code);
  if (status === 401 && key === session.get().key) signOut("Your key is no longer valid.");
  return error;
}

/**
 * Calls `/v1/<path>`, and throws an ApiError unless that succeeds.
 * @returns {Promise<Response>}
 */
export async function request(path, options = {}) {
  const { method, query, body, headers, signal, key = session.get().key } = options;
  // A hung service gives no error, so a slow GET marks it unreachable. Other methods may be slow.
  const alarm = method ? undefined : setTimeout(() => isReachable.set(false), PATIENCE_MS);
  const response = await fetch(`v1/${path}${queryString(query)}`, {
    method,
    signal,
    cache: "no-store",
    body: body && JSON.stringify(body),
    headers: {
      Authorization: `Bearer ${key}`,
      ...(body && { "Content-Type": "application/json" }),
      ...headers,
    },
  })
    .catch((error) => {
      throw signal?.aborted ? error : failure(0, "", key);
    })
    .finally(() => clearTimeout(alarm));
  noteServiceTime(response.headers.get("Date"));
  if (!response.ok) throw failure(response.status, await response.text(), key);
  isReachable.set(true);
  return response;
}

export const get = async (path, options) => (await request(path, options)).json();
export const getExactly = async (path, options) =>
  parseExactly(await (await request(path, options)).text());
export const post = (path, body, options) => get(path, { ...options, method: "POST", body });
export const patch = (path, body) => get(path, { method: "PATCH", body });
export const remove = (path) => get(path, { method: "DELETE" });

/** Every item of a list. `cursor` names the field that `after` takes. */
export async function getAll(path, { query, signal, cursor = "id" } = {}) {
  const items = [];
  for (;;) {
    const after = items.at(-1)?.[cursor];
    const page = await get(path, { signal, query: { limit: 100, ...query, after } });
    items.push(...page.data);
    if (!page.has_more) return items;
  }
}

/** Yields the `data` of a response's server-sent events, in the batches in which they arrive. */
export async function* eventBatches(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const lines = (rest + chunk.value).split(/\r?\n/);
    rest = lines.pop();
    yield lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim());
  }
}

/** Uploads a file with XMLHttpRequest, because fetch does not report an upload's progress. */
export function upload(file, { onProgress, signal }) {
  const { key } = session.get();
  const form = new FormData();
  form.append("file", file);
  return new Promise((resolve, reject) => {
    const call = new XMLHttpRequest();
    call.open("POST", "v1/files");
    call.setRequestHeader("Authorization", `Bearer ${key}`);
    call.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
    call.onloadend = () => {
      if (signal.aborted) reject(signal.reason);
      else if (call.status === 200) resolve(JSON.parse(call.responseText));
      else reject(failure(call.status, call.responseText, key));
    };
    signal.addEventListener("abort", () => call.abort());
    call.send(form);
  });
}
