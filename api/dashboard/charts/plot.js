// Draws charts with uPlot. No other module depends on that library.
import { compact, count } from "../lib/format.js";
import uPlot from "../vendor/uplot.js";

const COLOURS = 8;
const FEW_POINTS = 60;
const WHOLE_STEPS = [...Array(10).keys()].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power));

const WHOLE_SIZES = [...Array(50).keys()].map((power) => 2 ** power);

const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

export const colourName = (index) => `--series-${index % COLOURS}`;
/** When the colours run out, they are reused with dashes. */
export const isDashed = (index) => index >= COLOURS;

/** Each line is three series: its lowest values, its highest, and its smoothed means. */
export function plotData(lines) {
  return uPlot.join(lines.map(({ step, min, max, shown }) => [step, min, max, shown]));
}

function seriesOf({ colour, isHeldOut }) {
  const paint = (alpha) => () => css(colourName(colour)) + alpha;
  const edge = { stroke: paint("40"), width: 1, points: { show: false } };
  const hasFew = (plot, index) => plot.data[index].filter((y) => y != null).length <= limit;
  const limit = isHeldOut ? FEW_POINTS : 1;
  const points = { show: hasFew, size: 6, fill: paint("") };
  const dash = isDashed(colour) ? [6, 4] : undefined;
  return [{ ...edge }, { ...edge }, { stroke: paint(""), width: 1.75, dash, points }];
}

function axis(options) {
  return {
    stroke: () => css("--muted"),
    font: `11px ${css("--sans")}`,
    grid: { stroke: () => css("--grid"), width: 1 },
    ticks: { show: false },
    ...options,
  };
}

/** Ticks so close that `format` would give two of them one label are written in full. */
const labelled = (format) => (_, ticks) => {
  const shown = ticks.filter((tick) => tick != null);
  const areDistinct = new Set(shown.map(format)).size === shown.length;
  const label = areDistinct ? format : (tick) => `${Number(tick.toPrecision(12))}`;
  return ticks.map((tick) => (tick == null ? "" : label(tick)));
};

function stepLabels(plot, ticks) {
  const isCoarse = ticks.at(-1) >= 1e4 && ticks[1] - ticks[0] >= ticks.at(-1) / 100;
  return labelled(isCoarse ? compact : count)(plot, ticks);
}

function widestLabel(_, labels) {
  return Math.max(36, ...(labels ?? []).map((label) => 14 + label.length * 6.5));
}

/** Draws into `element`, follows its size and the theme, and returns the plot. */
export function createPlot(element, { lines, isLog, isSize, format, onCursor, onZoom }) {
  const size = () => ({ width: element.clientWidth, height: element.clientHeight });
  const sizes = new ResizeObserver(() => plot.setSize(size()));
  const repaint = () => plot.redraw(false, true);

  function zoom({ select: { left, width } }) {
    if (width < 5) return;
    const [from, to] = [left, left + width].map((x) => plot.posToVal(x, "x"));
    plot.setSelect({ width: 0, height: 0 }, false);
    onZoom({ from: Math.max(Math.floor(from), 0), to: Math.ceil(to) });
  }

  function release() {
    sizes.disconnect();
    removeEventListener("themeapplied", repaint);
  }

  const options = {
    ...size(),
    padding: [8, 14, 0, 0],
    legend: { show: false },
    scales: {
      x: { time: false, range: (_, min, max) => (min === max ? [min - 1, max + 1] : [min, max]) },
      y: isSize ? { range: (_, min, max) => [0, 1.15 * max || 1] } : { distr: isLog ? 3 : 1 },
    },
    axes: [
      axis({ size: 26, incrs: WHOLE_STEPS, space: 60, values: stepLabels, grid: { show: false } }),
      axis({
        size: widestLabel,
        space: 30,
        values: labelled(format),
        ...(isSize && { incrs: WHOLE_SIZES }),
      }),
    ],
    series: [{}, ...lines.flatMap(seriesOf)],
    bands: lines.map(({ colour }, index) => ({
      series: [3 * index + 2, 3 * index + 1],
      fill: () => `${css(colourName(colour))}20`,
    })),
    cursor: {
      y: false,
      points: { show: false },
      drag: { setScale: false },
      sync: {
        key: "steps",
        filters: { pub: (type) => type === "mousemove" || type === "mouseleave" },
      },
      bind: { dblclick: () => () => onZoom({}) },
    },
    hooks: {
      setCursor: [({ cursor: { left } }) => onCursor(left < 0 ? null : plot.posToVal(left, "x"))],
      setSelect: [zoom],
      destroy: [release],
    },
  };
  const plot = new uPlot(options, plotData(lines), element);
  sizes.observe(element);
  addEventListener("themeapplied", repaint);
  return plot;
}
