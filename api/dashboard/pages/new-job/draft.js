// The spec that the form starts with, and changes that a fix makes to it.
import { getExactly } from "../../lib/api.js";
import { declaredBy } from "../../lib/jobs.js";
import { isObject, parseExactly } from "../../lib/json.js";
import { storageName } from "../../lib/session.js";

export const DRAFT = storageName("draft");
const TAGS = { algorithm: "name", quantization: "method" };
const EPOCHS = ["training", "epochs"];
/** What an empty form holds. The API's own default is one epoch, which suits only large files. */
export const BLANK = { training: { epochs: "auto" } };

/** Returns the form's first spec: a clone, one made from a model or a file, or this tab's draft. */
export async function firstSpec(query, signal) {
  const { clone, model, file, fix, algorithm, predictions } = Object.fromEntries(query);
  if (algorithm) return { first: { model, algorithm } };
  if (predictions) return { first: { data: { train: { predictions } }, ...BLANK } };
  if (model) return { first: { model, ...BLANK } };
  if (file) return { first: { data: { train: file }, ...BLANK } };
  if (clone) {
    const job = await getExactly(`jobs/${encodeURIComponent(clone)}`, { signal });
    return { first: fix ? withFix(cloneOf(job), parseExactly(fix)) : cloneOf(job) };
  }
  const first = parseExactly(sessionStorage.getItem(DRAFT)) ?? BLANK;
  return { first, isDraft: JSON.stringify(first) !== JSON.stringify(BLANK) };
}

const trains = ({ algorithm = "sft" }) => declaredBy(algorithm?.name ?? algorithm).trains;

/** Removes automatic epochs when a job stops training, and restores them when it starts again. */
export function withSuitableEpochs(before, spec) {
  if (trains(before) === trains(spec)) return spec;
  const epochs = spec.training?.epochs;
  if (trains(spec)) return epochs === undefined ? withValue(spec, EPOCHS, "auto") : spec;
  return epochs === "auto" ? withValue(spec, EPOCHS, undefined) : spec;
}

/** The spec as it was submitted, with what Settings has changed since. */
function cloneOf({ submitted_spec: submitted, name: title, spec: { resources: current } }) {
  const { sweep, ...labels } = submitted.metadata ?? {}; // a clone is no part of the sweep
  let spec = withValue(submitted, ["metadata"], Object.keys(labels).length ? labels : undefined);
  spec = withValue(spec, ["name"], title ?? undefined);
  for (const [name, usual] of Object.entries({ priority: "normal", time_limit_seconds: null })) {
    if (current[name] === (submitted.resources?.[name] ?? usual)) continue;
    spec = withValue(spec, ["resources", name], current[name] ?? undefined);
  }
  return spec ?? {};
}

function withValue(section, [name, ...rest], value) {
  if (Array.isArray(section) && name in section) {
    const item = typeof section[name] === "string" ? { file: section[name] } : section[name];
    return section.with(name, rest.length ? withValue(item, rest, value) : value);
  }
  const next = { ...(isObject(section) && section) };
  const inner =
    typeof next[name] === "string" && TAGS[name] ? { [TAGS[name]]: next[name] } : next[name];
  next[name] = rest.length ? withValue(inner, rest, value) : value;
  if (next[name] === undefined) delete next[name];
  return Object.keys(next).length ? next : undefined;
}

/** Applies a fix to a spec. Null turns a top-level section off, and clears any deeper field. */
export function withFix(spec, { field, value }) {
  const path = field.split(".");
  return withValue(spec, path, path.length > 1 ? (value ?? undefined) : value) ?? {};
}
