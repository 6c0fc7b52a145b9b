// The live charts of one job, or of several laid over each other.
import { Action, Toggle } from "../components/buttons.js";
import { Empty, Loaded } from "../components/feedback.js";
import { count } from "../lib/format.js";
import { titleOf } from "../lib/jobs.js";
import { useResource } from "../lib/resource.js";
import { saveMetrics } from "../lib/saving.js";
import { html, useMemo, useShown, useState } from "../lib/ui.js";
import { Chart } from "./chart.js";
import { chartsOf, loadCurves } from "./curves.js";

const SHORT_RUN = 200;

const stepsOf = ({ progress }) => progress.total_steps ?? progress.step;

/** A key that changes whenever a job's curves may have changed. */
const stateOf = (job) => JSON.stringify([job.status, job.attempts, job.progress]);

/** Loads the jobs' curves. The page polls the jobs, and only changed ones are fetched again. */
function useCurves(jobs, range) {
  const view = JSON.stringify(range);
  const states = jobs.map(stateOf);
  const load = (signal, before) =>
    Promise.all(
      jobs.map(async (job, index) => {
        const known = before?.[index].view === view ? before[index] : undefined;
        if (known?.state === states[index]) return known;
        return { ...(await loadCurves(job.id, range, known, signal)), view, state: states[index] };
      }),
    );
  // Refresh on a timer. Using `version` would abort a long first load at every step.
  return useResource(load, [jobs.map((job) => job.id).join()], { every: 1, version: view });
}

export function Board({ jobs, labels = jobs.map(titleOf) }) {
  const [range, setRange] = useState({});
  const [chosenSmoothing, setSmoothing] = useState();
  const [wantsLog, setLog] = useState(false);
  const curves = useCurves(jobs, range);
  const runs = curves.data ?? [];
  const charts = useMemo(
    () => chartsOf(runs.map((run, index) => ({ ...run, label: labels[index] }))),
    [runs.map((run) => run.view + run.state).join(), labels.join()],
  );
  const width = Math.max(1, ...runs.map((run) => run.width));
  // No smoothing on a short run: the line would lag, and seem to lie above the held-out curve.
  const smoothing = chosenSmoothing ?? (jobs.some((job) => stepsOf(job) > SHORT_RUN) ? 0.6 : 0);
  const isZoomed = range.from != null || range.to != null;

  const board = () => {
    if (!charts.length && !isZoomed) {
      return html`
        <div class="card"><${Empty} title="No curves">They begin with the first step.<//></div>
      `;
    }
    return html`
      <div class="row toolbar">
        <label class="row tight">
          Smoothing
          <input
            type="range"
            min="0"
            max="0.99"
            step="0.01"
            value=${smoothing}
            onInput=${(event) => setSmoothing(event.target.valueAsNumber)}
          />
          <span class="amount">${smoothing.toFixed(2)}</span>
        </label>
        <${Toggle} checked=${wantsLog} onChange=${setLog}>Log scale<//>
        <${StepRange} range=${range} onChange=${setRange} />
        ${
          isZoomed &&
          html`
            <button type="button" class="link" onClick=${() => setRange({})}>All steps</button>
          `
        }
        <${Action} class="push" icon="download" run=${() => saveMetrics(jobs)}>CSV<//>
      </div>
      ${
        !charts.length &&
        html`
          <${Empty} title="No steps in this range" />
        `
      }
      <div class="charts">
        ${charts.map(
          (chart) => html`
            <${Chart}
              key=${chart.key}
              chart=${chart}
              smoothing=${smoothing}
              wantsLog=${wantsLog}
              onZoom=${setRange}
            />
          `,
        )}
      </div>
      <small>
        ${width > 1 && `A point is the mean of ${count(width)} steps, and the band their range. `}
        Drag across a chart to zoom in, and double-click to zoom out.
      </small>
    `;
  };
  return html`
    <div class="stack"><${Loaded} resource=${curves}>${board}<//></div>
  `;
}

function StepRange({ range, onChange }) {
  const field = (end, label, placeholder, min) => {
    const commit = ({ target }) => {
      if (!target.reportValidity()) return;
      onChange({ ...range, [end]: target.value ? target.valueAsNumber : undefined });
    };
    return html`
      <input
        type="number"
        min=${min}
        max="1000000000"
        aria-label=${label}
        placeholder=${placeholder}
        ref=${useShown(range[end])}
        onChange=${commit}
      />
    `;
  };
  return html`
    <div class="row tight step-range">
      Steps ${field("from", "From step", "first", 0)} to ${field("to", "To step", "last", 1)}
    </div>
  `;
}
