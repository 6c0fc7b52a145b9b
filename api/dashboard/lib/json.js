// JSON whose numbers stay as they were written. JavaScript would send 50.0 as 50, which a model's
// config refuses, round a long integer, and send 1e999 as null.

function asWritten(_, value, { source }) {
  const isWhole = typeof value === "number" && Math.trunc(value) === value;
  return isWhole && `${value}` !== source ? JSON.rawJSON(source) : value;
}

/**
 * Parses JSON and keeps its numbers as written. They can be shown or sent, but not computed with.
 */
export function parseExactly(text) {
  if (!JSON.rawJSON) throw new Error("This needs Chrome 117, Firefox 135, Safari 18.4 or later.");
  return JSON.parse(text, asWritten);
}

export const isObject = (value) =>
  value != null && typeof value === "object" && !Array.isArray(value) && !JSON.isRawJSON(value);
