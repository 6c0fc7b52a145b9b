// Converts values to and from the text in an input. Nothing typed is dropped: text that cannot be
// parsed goes to the API unchanged, which reports the error unless `check` does so first.
import { isObject, parseExactly } from "../../lib/json.js";

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const linesOf = (text) => text.split("\n").filter((line) => line.trim());

function readJson(text) {
  try {
    return parseExactly(text);
  } catch {
    return text;
  }
}

function readNumber(text) {
  return text.trim() && Number.isFinite(Number(text)) ? Number(text) : text;
}

/** Returns the short text if it parses back to the value (a line break would not), or else JSON. */
function shortOrJson(value, short, read) {
  return JSON.stringify(read(short)) === JSON.stringify(value) ? short : asText(value);
}

function readLines(text, { options = [] } = {}) {
  if (options.includes(text.trim())) return text.trim();
  const list = readJson(text);
  return Array.isArray(list) && list.every((each) => typeof each === "string")
    ? list
    : linesOf(text);
}

const pairOf = (line) =>
  line
    .match(/^(.*?)=(.*)$/)
    ?.slice(1)
    .map((part) => part.trim());

function checkLabels(text) {
  if (isObject(readJson(text))) return undefined;
  const stray = linesOf(text).find((line) => !pairOf(line));
  if (stray) return `Write "${stray}" as key=value.`;
  const keys = linesOf(text).map((line) => pairOf(line)[0]);
  const twice = keys.find((key, index) => keys.indexOf(key) < index);
  return twice === undefined ? undefined : `"${twice}" is given twice. Keep one.`;
}

function readLabels(text) {
  const labels = readJson(text);
  return isObject(labels) || checkLabels(text)
    ? labels
    : Object.fromEntries(linesOf(text).map(pairOf));
}

const labelLines = (labels) =>
  Object.entries(labels)
    .map((pair) => pair.join("="))
    .join("\n");

export const CODECS = {
  text: { show: asText, read: (text) => text },
  number: { show: asText, read: readNumber },
  json: { show: asText, read: readJson, hint: "JSON", isLong: true },
  lines: {
    show: (value) =>
      Array.isArray(value)
        ? shortOrJson(value, value.map(asText).join("\n"), readLines)
        : asText(value),
    read: readLines,
    hint: "One on each line",
    isLong: true,
  },
  labels: {
    show: (value) =>
      isObject(value) ? shortOrJson(value, labelLines(value), readLabels) : asText(value),
    read: readLabels,
    check: checkLabels,
    hint: "key=value, one on each line",
    isLong: true,
  },
};
