// Several jobs: their results, their curves laid over each other, and where their specs differ.
import { Board } from "../../charts/board.js";
import { Swatch } from "../../charts/chart.js";
import { Toggle } from "../../components/buttons.js";
import { Empty, Loaded, Notice } from "../../components/feedback.js";
import { Card, PageHeader } from "../../components/layout.js";
import { get, getAll } from "../../lib/api.js";
import { NONE, plural } from "../../lib/format.js";
import { distinctTitle, hasEnded, titleOf } from "../../lib/jobs.js";
import { useResource } from "../../lib/resource.js";
import { go } from "../../lib/router.js";
import { html, useState } from "../../lib/ui.js";
import { Results } from "./results.js";
import { Ranking, useSweep } from "./sweep.js";

/** Loads the jobs to compare, skipping any that is deleted or not shared. */
async function findJobs(sweep, ids, signal) {
  if (sweep)
    return (await getAll("jobs", { signal, query: { "metadata[sweep]": sweep } })).reverse();
  const find = (id) =>
    get(`jobs/${encodeURIComponent(id)}`, { signal }).catch((error) => {
      if (error.status !== 404) throw error;
    });
  return (await Promise.all(ids.map(find))).filter(Boolean);
}

async function withReport(job, before, signal) {
  if (job.status !== "succeeded") return job;
  const known = before?.find(({ id }) => id === job.id)?.report;
  return { ...job, report: known ?? (await get(`jobs/${job.id}/report`, { signal })) };
}

export function ComparePage({ query }) {
  const sweep = query.get("sweep");
  const ids = [...new Set(query.get("jobs")?.split(",").filter(Boolean))];
  const load = async (signal, before) =>
    Promise.all((await findJobs(sweep, ids, signal)).map((job) => withReport(job, before, signal)));
  const jobs = useResource(load, [sweep, ids.join()], {
    every: (jobs) => (jobs.every(hasEnded) ? 30 : 3),
  });
  const ranking = useSweep(sweep);
  const shown = jobs.data?.map((job) => job.id) ?? ids;
  const missing = jobs.data ? ids.filter((id) => !shown.includes(id)) : [];
  const show = (ids) => go("compare", { jobs: ids.join() });

  const comparison = (jobs) =>
    jobs.length
      ? html`
          <${Comparison}
            jobs=${jobs}
            sweep=${ranking}
            onRemove=${(id) => show(shown.filter((each) => each !== id))}
          />
        `
      : html`
          <${Card}>
            <${Empty}
              title=${sweep ? "This sweep has no jobs that you can see" : "Nothing to compare yet"}
            >
              <a href="#/jobs">Tick some in the list of jobs</a>
            <//>
          <//>
        `;
  return html`
    <${PageHeader}
      title="Compare"
      subtitle=${(sweep ? `Sweep ${sweep.replace(/^sweep-/, "")} · ` : "") + plural(shown.length, "job")}
    >
      <${Picker} shown=${shown} onAdd=${(id) => show([...shown, id])} />
    <//>
    <div class="stack wide">
      ${
        missing.length > 0 &&
        html`
          <${Notice} tone="warn">Deleted, or not shared with you: ${missing.join(", ")}<//>
        `
      }
      <${Loaded} resource=${jobs}>${comparison}<//>
    </div>
  `;
}

function Picker({ shown, onAdd }) {
  const recent = useResource((signal) => get("jobs", { signal, query: { limit: 100 } }), []);
  const jobs = recent.data?.data ?? [];
  const sweeps = [...new Set(jobs.map((job) => job.metadata.sweep).filter(Boolean))];
  const menu = (label, options, pick) => html`
    <select
      class="menu"
      aria-label=${label}
      value=""
      onChange=${({ target }) => target.value && pick(target.value)}
    >
      <option value="">${label}…</option>
      ${options.map(
        ([value, text]) => html`
          <option key=${value} value=${value}>${text}</option>
        `,
      )}
    </select>
  `;
  const others = jobs.filter((job) => !shown.includes(job.id));
  return html`
    ${
      sweeps.length > 0 &&
      menu(
        "Open a sweep",
        sweeps.map((id) => [id, id]),
        (sweep) => go("compare", { sweep }),
      )
    }
    ${menu(
      "Add a job",
      others.map((job) => [job.id, distinctTitle(job, jobs)]),
      onAdd,
    )}
  `;
}

/** Every value of a spec, by its dotted path. */
function settingsOf(value, path = []) {
  const isNested = value && typeof value === "object" && Object.values(value).length > 0;
  const isPlainList = Array.isArray(value) && value.every((item) => typeof item !== "object");
  if (isNested && !isPlainList) {
    return Object.entries(value).flatMap(([name, each]) => settingsOf(each, [...path, name]));
  }
  return [[path.join("."), typeof value === "string" ? value : JSON.stringify(value)]];
}

function settingRows(jobs) {
  const settings = jobs.map(({ spec: { name, ...spec } }) => new Map(settingsOf(spec)));
  const paths = new Set(settings.flatMap((each) => [...each.keys()]));
  // A setting that the first job lacks goes with the others of its section.
  const sections = Map.groupBy(paths, (path) => path.split(".")[0]);
  return [...sections.values()].flat().map((path) => {
    const values = settings.map((each) => each.get(path) ?? NONE);
    // Null beside a job that has no such setting is no difference.
    const distinct = new Set(settings.map((each) => each.get(path) ?? "null"));
    return { path, values, differs: distinct.size > 1 };
  });
}

/** Jobs of one name are told apart by the few settings in which they differ, or by their ids. */
function labelsOf(jobs, rows) {
  const names = jobs.map(titleOf);
  if (new Set(names).size === jobs.length) return names;
  const differing = rows.filter((row) => row.differs);
  const bySettings = jobs.map((_, index) =>
    differing.map(({ path, values }) => `${path.split(".").at(-1)}=${values[index]}`).join(" "),
  );
  if (differing.length <= 2 && new Set(bySettings).size === jobs.length) return bySettings;
  return jobs.map((job) => distinctTitle(job, jobs));
}

function Comparison({ jobs, sweep, onRemove }) {
  const rows = settingRows(jobs);
  const labels = labelsOf(jobs, rows);
  return html`
    ${
      sweep
        ? html`
            <${Ranking} sweep=${sweep} jobs=${jobs} labels=${labels} />
          `
        : html`
            <${Results} jobs=${jobs} labels=${labels} onRemove=${onRemove} />
          `
    }
    <${Settings} rows=${rows} labels=${labels} />
    <${Board} jobs=${jobs} labels=${labels} />
  `;
}

function Settings({ rows, labels }) {
  const [showsAll, setShowsAll] = useState(false);
  const shown = rows.filter((row) => showsAll || row.differs);
  const toggle = html`
    <${Toggle} checked=${showsAll} onChange=${setShowsAll}>Show all settings<//>
  `;
  return html`
    <${Card} title="Where the specs differ" actions=${toggle}>
      ${
        shown.length === 0
          ? html`
              <small>Nowhere.</small>
            `
          : html`
              <div class="scroller settings" tabindex="0" role="group" aria-label="Settings">
                <table>
                  <thead>
                    <tr>
                      <th scope="col">Setting</th>
                      ${labels.map(
                        (label, index) => html`
                          <th scope="col">
                            <${Swatch} colour=${index} />
                            ${label}
                          </th>
                        `,
                      )}
                    </tr>
                  </thead>
                  <tbody>
                    ${shown.map(
                      ({ path, values, differs }) => html`
                        <tr key=${path} class=${differs && showsAll ? "differs" : undefined}>
                          <th scope="row">${path}</th>
                          ${values.map(
                            (value, index) => html`
                              <td data-label=${labels[index]}>${value}</td>
                            `,
                          )}
                        </tr>
                      `,
                    )}
                  </tbody>
                </table>
              </div>
            `
      }
    <//>
  `;
}
