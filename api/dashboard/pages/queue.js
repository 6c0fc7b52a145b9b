// The box at a glance: what each device does, and who waits for what.
import { Action, LinkButton } from "../components/buttons.js";
import { Empty, Loaded, Notice, Prose } from "../components/feedback.js";
import { JobLink, JobTable, Status, Steps } from "../components/job-parts.js";
import { Ago, Card, Meter, PageHeader } from "../components/layout.js";
import { Pager, Table, usePages } from "../components/table.js";
import { get, getAll, post } from "../lib/api.js";
import { bytes, duration, fromNow, NONE, plural, secondsSince } from "../lib/format.js";
import { ENDED, methodOf, modelName, shortId } from "../lib/jobs.js";
import { useResource } from "../lib/resource.js";
import { useMe } from "../lib/session.js";
import { html } from "../lib/ui.js";

const NO_WORKER = "No worker is running, so nothing is planned or trained. Start `tunery worker`.";

async function loadBox(signal) {
  const [workers, queue, running] = await Promise.all([
    getAll("workers", { signal }),
    get("queue", { signal }), // those that run come first
    getAll("jobs", { signal, query: { status: "running" } }),
  ]);
  const jobs = new Map(running.map((job) => [job.id, job]));
  const entries = new Map(queue.data.map((entry) => [entry.id, entry]));
  return { workers, entries, jobs };
}

/** The whole team sees an entry, and only some may open its job. */
const mayOpen = (me, entry) => Boolean(entry.name) || me.is_admin || entry.owner === me.name;

/** Loads the waiting jobs, as queue entries have no spec. Each reloads when its status changes. */
function useWaitingJobs(entries = []) {
  const me = useMe();
  const waiting = entries.filter((entry) => entry.status !== "running" && mayOpen(me, entry));
  const load = async (signal, known) => {
    const find = ({ id, status }) =>
      known?.get(id)?.status === status ? known.get(id) : get(`jobs/${id}`, { signal });
    return new Map((await Promise.all(waiting.map(find))).map((job) => [job.id, job]));
  };
  const version = waiting.map(({ id, status }) => id + status).join();
  return useResource(load, [], { version }).data;
}

export function QueuePage() {
  const box = useResource(loadBox, [], { every: 2 });
  const queue = usePages("queue", { limit: 25 }, { every: 2 });
  const waiting = useWaitingJobs(queue.data?.data);
  const jobOf = ({ id }) => box.data?.jobs.get(id) ?? waiting?.get(id);
  // The two lists are fetched at different moments, but must show a running job the same way.
  const asOnItsDevice = (entry) => {
    const same = box.data?.entries.get(entry.id);
    return same?.status === "running" && entry.status === "running" ? same : entry;
  };
  const query = { status: ENDED, limit: 5 };
  const ended = useResource((signal) => get("jobs", { signal, query }), [], {
    every: 30,
    version: queue.data?.data.map((entry) => entry.id).join(),
  });
  return html`
    <${PageHeader}
      title="Queue"
      subtitle="What the team's devices are doing, and what comes next."
    />
    <div class="stack wide">
      <${Loaded} resource=${box}>
        ${(data) => html`
          <${Workers} ...${data} reload=${box.reload} />
        `}
      <//>
      <${Card} title="Running and waiting">
        <${Loaded} resource=${queue}>
          ${({ data }) => html`
            <${Entries} entries=${data.map(asOnItsDevice)} jobOf=${jobOf} />
          `}
        <//>
        <${Pager} pages=${queue} />
      <//>
      ${
        ended.data?.data.length > 0 &&
        html`
          <${Card}
            title="Ended"
            actions=${html`
              <a href="#/jobs">All jobs</a>
            `}
          >
            <${JobTable} jobs=${ended.data.data} />
          <//>
        `
      }
    </div>
  `;
}

function Workers({ workers, reload, ...work }) {
  const me = useMe();
  if (!workers.length) {
    return html`
      <${Notice} tone="warn">
        <${Prose} text=${NO_WORKER} />
      <//>
    `;
  }
  return workers.map((worker) => {
    const [verb, label] = worker.is_draining ? ["resume", "Resume"] : ["drain", "Drain"];
    const uptime = duration(secondsSince(worker.started_at));
    const toggle = () => post(`workers/${worker.id}/${verb}`).then(reload);
    return html`
      <section key=${worker.id} class="stack tight">
        <div class="row">
          <h2>${worker.hostname}</h2>
          <small>${`${plural(worker.devices.length, "device")} · up ${uptime}`}</small>
          ${
            worker.is_draining &&
            html`
              <span class="badge warn">Starts no more jobs</span>
            `
          }
          ${
            me.is_admin &&
            html`
              <${Action} class="link push" run=${toggle}>${label}<//>
            `
          }
        </div>
        <div class="devices">
          ${worker.devices.map(
            (device) => html`
              <${Device} key=${device.id} device=${device} chat=${worker.chat} ...${work} />
            `,
          )}
        </div>
      </section>
    `;
  });
}

function Device({ device, chat, entries, jobs }) {
  const running = device.job_ids.map((id) => entries.get(id)).filter(Boolean);
  const held = [
    ["planned for jobs", running.reduce((sum, entry) => sum + entry.memory_bytes, 0)],
    ["for chat", chat?.device === device.id ? chat.memory_bytes : 0],
    ["held by other programs", device.others_bytes],
  ].filter(([, size]) => size > 0);
  const total = held.reduce((sum, [, size]) => sum + size, 0);
  const uses = held.map(([use, size]) => `${bytes(size)} ${use}`);
  const isBusy = device.job_ids.length > 0;
  return html`
    <article class="card stack tight">
      <div class="row spread">
        <h3>${device.name}</h3>
        <span class=${isBusy ? "badge dotted live" : "badge dotted"}>
          ${isBusy ? "Busy" : "Idle"}
        </span>
      </div>
      <${Meter} share=${total / device.memory_bytes} label="Memory of ${device.name}" tone="tall" />
      <small>${[`${bytes(device.memory_bytes)} in all`, ...uses].join(" · ")}</small>
      ${running.map(
        (entry) => html`
          <div key=${entry.id} class="row spread">
            <span>
              <${EntryName} entry=${entry} job=${jobs.get(entry.id)} />
              <small>${entry.owner}</small>
            </span>
            <div>
              <small>${timeLeft(entry)}</small>
              <${Yielding} entry=${entry} />
            </div>
          </div>
        `,
      )}
    </article>
  `;
}

function EntryName({ entry, job }) {
  return mayOpen(useMe(), entry) || job
    ? html`
        <${JobLink} job=${entry} />
      `
    : html`
        <span class="name">${shortId(entry.id)}</span>
      `;
}

const timeLeft = ({ estimated_seconds: left }) =>
  left == null ? NONE : `about ${duration(left)} left`;

function Yielding({ entry: { estimated_yield: time } }) {
  return (
    time != null &&
    html`
      <small>yields ${fromNow(time)}</small>
    `
  );
}

function Timing({ entry, job }) {
  if (entry.status === "running") {
    const held =
      job &&
      html`
        <small>${duration(job.device_seconds / entry.devices)} so far</small>
      `;
    return html`
      <span>
        ${timeLeft(entry)}
        <${Yielding} entry=${entry} />
        ${held}
      </span>
    `;
  }
  const start = entry.estimated_start && `starts ${fromNow(entry.estimated_start)}`;
  const takes =
    entry.estimated_seconds != null &&
    html`
      <small>takes about ${duration(entry.estimated_seconds)}</small>
    `;
  return html`
    <span>${start ?? "start not known"}${takes}</span>
  `;
}

function Entries({ entries, jobOf }) {
  if (!entries.length) {
    return html`
      <${Empty} title="Nothing is running or waiting">
        <${LinkButton} href="#/new" icon="plus">Start a job<//>
      <//>
    `;
  }
  const what = (entry, job = jobOf(entry)) => html`
    <${EntryName} entry=${entry} job=${job} />
    <small>
      ${[
        job && `${methodOf(job)} · ${modelName(job.spec.model)}`,
        entry.devices && `${entry.devices} × ${bytes(entry.memory_bytes)}`,
        entry.priority !== "normal" && `${entry.priority} priority`,
      ]
        .filter(Boolean)
        .join(" · ")}
    </small>
  `;
  const status = (entry) => html`
    <span class="row tight">
      <${Status} job=${entry} />
      ${entry.position && `#${entry.position}`}
    </span>
  `;
  const doing = (entry, job = jobOf(entry)) =>
    (entry.reason &&
      html`
        <${Prose} text=${entry.reason.message} />
      `) ??
    (job
      ? html`
          <${Steps} job=${job} />
        `
      : NONE);
  const columns = [
    { title: "Job", kind: "main", cell: what },
    { title: "Owner", cell: (entry) => entry.owner },
    { title: "Status", cell: status },
    { title: "Progress", kind: "sentence", cell: doing },
    {
      title: "Time",
      cell: (entry) => html`
        <${Timing} entry=${entry} job=${jobOf(entry)} />
      `,
    },
    {
      title: "Submitted",
      cell: (entry) => html`
        <${Ago} time=${entry.created_at} />
      `,
    },
  ];
  return html`
    <${Table} label="Queue" columns=${columns} rows=${entries} />
  `;
}
