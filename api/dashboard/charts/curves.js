// Loading curves, and turning them into what the charts draw.
import { get } from "../lib/api.js";
import { bytes, figure, words } from "../lib/format.js";

const POINTS = 1000;
const COLUMNS = ["step", "mean", "min", "max"];
const FIRST = ["reward", "loss", "accuracy", "mean_token_accuracy"];
const LAST = ["grad_norm", "learning_rate", "tokens_per_second", "tokens", "device_memory_bytes"];
const TITLES = new Map([
  ["grad_norm", "Gradient norm"],
  ["tokens", "Tokens per step"],
  ["device_memory_bytes", "Peak memory"],
  ["kl", "KL divergence"],
]);

/**
 * Loads a job's curves over a range of steps. Given the last call's result as `known`, it fetches
 * only from the last bucket on, which may have grown or gained a held-out measure.
 */
export async function loadCurves(jobId, { from, to }, known, signal) {
  const start = Math.max((from ?? 0) - 1, 0);
  const read = (query) =>
    get(`jobs/${jobId}/curves`, { signal, query: { until: to, points: POINTS, ...query } });
  if (known && known.last_step - start <= 2 * POINTS * known.width) {
    const { width, revision, last_step: last } = known;
    const after = Math.max(Math.floor((last - 1) / width) * width, start);
    const end = await read({ after, width });
    if (end.revision === revision && end.width === width) return joined(known, end, after);
  }
  return read({ after: start });
}

function joined(known, end, after) {
  if (after === 0) return end;
  const curves = { ...end.curves };
  for (const [name, curve] of Object.entries(known.curves)) {
    const kept = curve.step.findLastIndex((step) => step <= after) + 1;
    const column = (key) => [key, curve[key].slice(0, kept).concat(end.curves[name]?.[key] ?? [])];
    curves[name] = Object.fromEntries(COLUMNS.map(column));
  }
  return { ...end, curves };
}

/** An exponential moving average, corrected so that it does not lean towards its start. */
export function smoothed(values, weight) {
  let sum = 0;
  let total = 0;
  return values.map((value) => {
    if (value == null) return null;
    sum = sum * weight + value;
    total = total * weight + 1;
    return sum / total;
  });
}

function rank(measure) {
  if (FIRST.includes(measure)) return FIRST.indexOf(measure) - FIRST.length;
  return LAST.indexOf(measure) + 1;
}

/**
 * A chart for each measure. One job's held-out curve shares a chart with its training curve; with
 * several jobs, colour tells the jobs apart, and held-out curves get charts of their own.
 * @param {{label: string, curves: object}[]} runs
 */
export function chartsOf(runs) {
  const isOverlay = runs.length > 1;
  const charts = new Map();
  runs.forEach((run, index) => {
    for (const [name, curve] of Object.entries(run.curves)) {
      const isHeldOut = name.startsWith("eval_");
      const measure = name.replace(/^eval_/, "");
      const key = isOverlay ? name : measure;
      if (measure === "epoch") continue;
      if (!charts.has(key)) charts.set(key, emptyChart(key, measure));
      const line = isOverlay
        ? { label: run.label, colour: index }
        : { label: isHeldOut ? "Held out" : "Training", colour: Number(isHeldOut) };
      charts.get(key).lines.push({ ...curve, ...line, isHeldOut });
    }
  });
  for (const { lines } of charts.values()) lines.sort((a, b) => a.colour - b.colour);
  return [...charts.values()].sort((a, b) => a.rank - b.rank || a.key.localeCompare(b.key));
}

function emptyChart(key, measure) {
  const title = TITLES.get(measure) ?? words(measure);
  const isSize = measure.endsWith("_bytes");
  return {
    key,
    title: key === measure ? title : `${title}, held out`,
    rank: rank(measure),
    format: isSize ? bytes : figure,
    isSize,
    isNoisy: !["learning_rate", "device_memory_bytes"].includes(measure),
    lines: [],
  };
}
