// Rewrites the service's messages for the dashboard: routes as buttons, settings as fields.
import { words } from "./format.js";

const LABELS = {
  r: "Rank (r)",
  rslora: "rsLoRA",
  dora: "DoRA",
  lora: "LoRA",
  bos: "BOS",
  eos: "EOS",
};

const ROUTES = [
  [/Raise the limit with PATCH \S+, and retry it/, "Raise the limit, and retry it"],
  [/time_limit_seconds with PATCH \S+ first/, "the time limit in Settings first"],
  [/Retry it: POST \S+\/retry/, "Press Retry"],
  [/POST \S+\/evaluate runs it again/, "Evaluate again, on the Report tab, repeats it"],
  [/see GET \S+\/checkpoints/, "see the job's Checkpoints tab"],
  [/Give an `id` from GET \/v1\/keys/, "Choose one from the list of keys"],
  [/ from GET \/v1\/aliases\S+\/history/, ""],
  [/GET \/v1\/users lists them/, "The Users page lists them"],
  [/GET \/v1\/workers lists them/, "The Queue page lists them"],
  [/GET \/v1\/(\w+) lists them/, "Choose one from the list of $1"],
  [/(with )?`tunery hub-token set`/, "on the Keys page"],
  [/ in GET \/v1\/models/, " any more"],
  [
    /Give a file id from POST \/v1\/files, .*?…\}\./,
    "Choose a file, or name a data set or a path.",
  ],
  [/Upload data with POST \/v1\/files, and name it by its id/, "Upload the data as a file"],
  [/Upload one with POST \/v1\/files/, "Or upload one"],
  [/Make one with POST \/v1\/links/, "Press Download again"],
  [/Add a mapping to `data`, such as/, "Say which is which: for example, set"],
  [/: see `rejections`/, ""],
];

/** The form's label for a field, from the last part of its path. */
export const fieldLabel = (name) => LABELS[name] ?? words(String(name));

function valueInWords(value) {
  if (value === null || value === "") return "none";
  if (Array.isArray(value)) return value.map(valueInWords).join(", ");
  if (typeof value !== "object") return `“${String(value).replaceAll("\n", "↵")}”`;
  return Object.entries(value)
    .map(([name, each]) => `${name}: ${valueInWords(each)}`)
    .join(", ");
}

const labelOf = ({ field }) => fieldLabel(field.split(".").at(-1));
const settingOf = (fix) => `${labelOf(fix)} to ${valueInWords(fix.value)}`;

/** What a button that applies this fix says. */
export function fixLabel(fix) {
  if (fix.value !== null) return `Set ${settingOf(fix)}`;
  return fix.field === "lora" ? "Train all weights" : `Clear ${labelOf(fix)}`;
}

/** The fixes that this message proposes, out of a plan's. */
export const fixesOf = (text, fixes = []) => fixes.filter(({ quote }) => text.includes(quote));

export function inPagesWords(message, fixes = []) {
  let text = ROUTES.reduce((text, [route, words]) => text.replace(route, words), message);
  for (const fix of fixes.filter(({ quote }) => quote)) {
    const setting = settingOf(fix);
    if (fix.value === null) text = text.replace(`set ${fix.quote}`, () => `clear ${labelOf(fix)}`);
    text = text
      .replace(`with ${fix.quote}`, () => `by setting ${setting}`)
      .replace(`use ${fix.quote}`, () => `set ${setting}`)
      .replace(fix.quote, () => setting);
  }
  return text;
}
