// Getting things out of the browser: downloads, CSV and the clipboard.
import { get, getAll, post, request } from "./api.js";

function follow(url, filename) {
  Object.assign(document.createElement("a"), { href: url, download: filename }).click();
}

/** Downloads through a signed link, so that the browser streams to disk whatever the size. */
export async function download(path, filename = "") {
  // The browser shows no reason for a refused download, so check the start of the response first.
  await (await request(path)).body.cancel();
  const link = await post("links", { path: `/v1/${path}` });
  follow(`.${link.url}`, filename);
}

/** @param {string} name An artifact, or a file in one: `merged/config.json`. */
export const downloadArtifact = (job, name) =>
  download(`jobs/${job.id}/artifacts/${name.split("/").map(encodeURIComponent).join("/")}`);

/** Escapes text that a spreadsheet would run as a formula. Numbers stay numbers. */
function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  const inert = /^\s*[=+\-@＝＋－＠]|^[\t\r\n]/.test(value) ? `'${value}` : value;
  return `"${inert.replaceAll('"', '""')}"`;
}

/** @param {unknown[][]} rows */
export function saveCsv(filename, rows) {
  const lines = rows.map((row) => `${row.map(csvCell).join(",")}\r\n`);
  // Without the byte order mark, Excel does not read UTF-8.
  const url = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  follow(url, filename);
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

/**
 * The measures from before training are not among the steps' metrics, but the curves start there.
 */
async function stepsOf(job) {
  const [{ curves }, steps] = await Promise.all([
    get(`jobs/${job.id}/curves`, { query: { until: 1 } }),
    getAll(`jobs/${job.id}/metrics`, { cursor: "step", query: { limit: 10_000 } }),
  ]);
  const before = Object.entries(curves)
    .filter(([, curve]) => curve.step[0] === 0)
    .map(([name, curve]) => [name, curve.mean[0]]);
  return before.length ? [{ step: 0, ...Object.fromEntries(before) }, ...steps] : steps;
}

/** Saves the metrics of every step of these jobs, without downsampling. */
export async function saveMetrics(jobs) {
  const metrics = await Promise.all(jobs.map(stepsOf));
  const names = new Set(["step"]);
  for (const step of metrics.flat()) Object.keys(step).forEach((name) => names.add(name));
  const rows = jobs.flatMap((job, index) =>
    metrics[index].map((step) => [job.id, job.name, ...Array.from(names, (name) => step[name])]),
  );
  const filename = `${jobs.length === 1 ? jobs[0].id : "jobs"}-metrics.csv`;
  saveCsv(filename, [["job", "name", ...names], ...rows]);
}

export async function copyText(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page on plain http has no navigator.clipboard.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const wasCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  if (!wasCopied) throw new Error("The browser would not copy. Select the text, and copy it.");
}
