import { Action } from "../components/buttons.js";
import { openDialog } from "../components/dialog.js";
import { Loaded, Notice } from "../components/feedback.js";
import { Ago, Card, Facts, PageHeader } from "../components/layout.js";
import { Table } from "../components/table.js";
import { get, post } from "../lib/api.js";
import { bytes, count, NONE, plural, words } from "../lib/format.js";
import { useResource } from "../lib/resource.js";
import { useMe } from "../lib/session.js";
import { html, useState } from "../lib/ui.js";

const sizeColumn = (title, field) => ({ title, kind: "number", cell: (row) => bytes(row[field]) });

const USER_COLUMNS = [
  { title: "User", kind: "main", cell: (user) => user.name },
  sizeColumn("Total", "bytes"),
  sizeColumn("Jobs", "jobs_bytes"),
  sizeColumn("Uploads", "files_bytes"),
  sizeColumn("Plans", "plans_bytes"),
];
const JOB_COLUMNS = [
  {
    title: "Job",
    kind: "main",
    cell: (job) => html`
      <a class="name" href="#/jobs/${job.id}">${job.name ?? job.id}</a>
    `,
  },
  { title: "Owner", cell: (job) => job.owner },
  { title: "Status", cell: (job) => words(job.status) },
  sizeColumn("Total", "bytes"),
  sizeColumn("Artifacts", "artifacts_bytes"),
  sizeColumn("Checkpoints", "checkpoints_bytes"),
];
const CACHE_COLUMNS = [
  { title: "Name", kind: "main", cell: (each) => each.name },
  { title: "Type", cell: (each) => (each.type === "model" ? "Model" : "Data set") },
  { title: "Users", cell: (each) => each.users.join(", ") || NONE },
  {
    title: "Last used",
    cell: (each) =>
      each.last_used_at
        ? html`
            <${Ago} time=${each.last_used_at} />
          `
        : NONE,
  },
  sizeColumn("Size", "bytes"),
];
const REMOVED_COLUMNS = [
  { title: "What", kind: "main", cell: (item) => item.description },
  { title: "Id", cell: (item) => item.id },
  sizeColumn("Size", "bytes"),
];
const KEPT_COLUMNS = [
  { title: "Why it stays", kind: "main", cell: (kept) => kept.reason },
  { title: "Kind", cell: (kept) => words(kept.kind) },
  { title: "Count", kind: "number", cell: (kept) => count(kept.count) },
  sizeColumn("Size", "bytes"),
];

/** A table that is left out when it has no rows. */
function Rows({ label, columns, rows }) {
  return (
    rows.length > 0 &&
    html`
      <${Table} label=${label} columns=${columns} rows=${rows} keyOf=${JSON.stringify} />
    `
  );
}

/** A dry run or a real one. What a dry run shows is all that its button can remove. */
function Pruning({ result, remove }) {
  const amount = `${plural(result.removed.length, "item")}, ${bytes(result.bytes)}`;
  const actions =
    result.dry_run &&
    result.removed.length > 0 &&
    html`
      <${Action} class="danger" icon="trash" run=${remove}>Remove ${amount}<//>
    `;
  const title = !result.removed.length
    ? "There is nothing to prune"
    : result.dry_run
      ? "What would be removed"
      : `Removed ${amount}`;
  return html`
    <${Card} title=${title} actions=${actions}>
      ${result.warnings.map(
        (warning) => html`
          <${Notice} tone="warn">${warning}<//>
        `,
      )}
      <${Rows} label="Removed" columns=${REMOVED_COLUMNS} rows=${result.removed} />
      <${Rows} label="Kept" columns=${KEPT_COLUMNS} rows=${result.kept} />
    <//>
  `;
}

function Usage({ usage, isWhole }) {
  const facts = [
    ["In use", bytes(usage.bytes)],
    ["Model cache", bytes(usage.cache_bytes)],
    isWhole && ["Database and other files", bytes(usage.other_bytes)],
    ["Free", bytes(usage.free_bytes)],
  ];
  const isCut = usage.jobs.length < usage.job_count;
  const largest = `The ${usage.jobs.length} largest of ${plural(usage.job_count, "job")}`;
  const sections = [
    ["By user", USER_COLUMNS, usage.users],
    [isCut ? largest : "By job", JOB_COLUMNS, usage.jobs],
    ["Model cache", CACHE_COLUMNS, usage.cache],
  ].filter(([, , rows]) => rows.length);
  return html`
    <div class="stack">
      <${Card}><${Facts} items=${facts} /><//>
      ${sections.map(
        ([title, columns, rows]) => html`
          <${Card} title=${title}><${Rows} label=${title} columns=${columns} rows=${rows} /><//>
        `,
      )}
    </div>
  `;
}

export function DiskPage() {
  const me = useMe();
  const usage = useResource((signal) => get("disk", { signal }), []);
  const [pruning, setPruning] = useState(null);

  async function preview({ days }) {
    const asked = { older_than_days: Number(days) };
    const result = await post("disk/prune", { ...asked, dry_run: true });
    async function remove() {
      const ids = result.removed.map((item) => item.id);
      setPruning({ result: await post("disk/prune", { ...asked, ids, dry_run: false }) });
      usage.reload();
    }
    setPruning({ result, remove });
  }

  const askForAge = () =>
    openDialog({
      title: "Prune the disk",
      body: html`
        <p>
          This finds old checkpoints, leftover files and, for an admin, unused models. Exports and
          uploads stay, as does whatever a job, an alias or chat needs.
        </p>
        <label class="field">
          <span>Older than, in days</span>
          <input name="days" type="number" required min="0" step="any" defaultValue="7" />
        </label>
      `,
      action: "Show what would go",
      submit: preview,
    });

  const subtitle = me.is_admin ? "What the whole team stores." : "What you store.";
  return html`
    <${PageHeader} title="Disk" subtitle=${subtitle}>
      <${Action} icon="trash" run=${askForAge}>Prune<//>
    <//>
    <div class="stack">
      ${
        pruning &&
        html`
          <${Pruning} ...${pruning} />
        `
      }
      <${Loaded} resource=${usage}>
        ${(data) => html`
          <${Usage} usage=${data} isWhole=${me.is_admin} />
        `}
      <//>
    </div>
  `;
}
