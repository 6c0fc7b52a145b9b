import { askForAlias } from "../../components/alias-parts.js";
import { Action, IconAction, LinkButton } from "../../components/buttons.js";
import { confirmDanger, openDialog } from "../../components/dialog.js";
import { Empty, Loaded } from "../../components/feedback.js";
import { Ago, Card } from "../../components/layout.js";
import { Pager, Table, usePages } from "../../components/table.js";
import { patch, remove } from "../../lib/api.js";
import { bytes, count } from "../../lib/format.js";
import { hasEnded, titleOf, writesText } from "../../lib/jobs.js";
import { href } from "../../lib/router.js";
import { downloadArtifact } from "../../lib/saving.js";
import { mayChange, useMe } from "../../lib/session.js";
import { html } from "../../lib/ui.js";
import { askToExport } from "./export-dialog.js";

function askForTag(path, { step, tag }, done) {
  openDialog({
    title: `Tag step ${count(step)}`,
    body: html`
      <label class="field">
        <span>Tag</span>
        <input name="tag" maxlength="100" defaultValue=${tag ?? "keep"} />
      </label>
      <small>A tagged checkpoint is never pruned. Leave this empty to remove the tag.</small>
    `,
    action: "Save",
    submit: ({ tag }) => patch(path, { tag: tag || null }).then(done),
  });
}

const exportStep = (job, { id, step }) =>
  askToExport({
    model: id,
    title: `Export step ${count(step)}`,
    name: `${titleOf(job)}, step ${step}`,
    formats: job.plan.start.head === "tokens" ? ["merged", "gguf"] : ["merged"],
  });

export function Checkpoints({ job }) {
  const isOwn = mayChange(useMe(), job);
  const list = `jobs/${job.id}/checkpoints`;
  const pages = usePages(
    list,
    { limit: 25 },
    { every: hasEnded(job) ? 0 : 5, version: job.status },
  );
  const discard = ({ id, step }) =>
    confirmDanger(`Delete step ${count(step)}?`, "The checkpoint goes for good.", "Delete", () =>
      remove(`${list}/${id}`).then(pages.reload),
    );
  const name = ({ step, tag, is_best }) => html`
    <span class="row tight">
      <span class="name">Step ${count(step)}</span>
      ${
        is_best &&
        html`
          <span class="badge good">Best</span>
        `
      }
      ${
        tag &&
        html`
          <span class="badge live">${tag}</span>
        `
      }
    </span>
  `;
  const actions = (each) => html`
    ${
      writesText(job) &&
      html`
        <${LinkButton} href=${href("chat", { model: each.id })}>Chat<//>
        <${LinkButton} href=${href("new", { model: each.id })}>Train on<//>
      `
    }
    <${Action} run=${() => exportStep(job, each)}>Export<//>
    ${
      isOwn &&
      html`
        <${Action} run=${() => askForTag(`${list}/${each.id}`, each, pages.reload)}>Tag<//>
      `
    }
    <${Action}
      aria-label="Set an alias for ${each.name}"
      run=${() => askForAlias(`step ${count(each.step)}`, each.id)}
    >
      Alias
    <//>
    <${IconAction}
      icon="download"
      label="Download ${each.name}"
      run=${() => downloadArtifact(job, each.name)}
    />
    ${
      isOwn &&
      hasEnded(job) &&
      html`
        <${IconAction} icon="trash" label="Delete ${each.name}" run=${() => discard(each)} />
      `
    }
  `;
  const columns = [
    { title: "Checkpoint", kind: "main", cell: name },
    { title: "Size", kind: "number", cell: (each) => bytes(each.bytes) },
    {
      title: "Saved",
      cell: (each) => html`
        <${Ago} time=${each.created_at} />
      `,
    },
    { title: "Actions", kind: "actions", cell: actions },
  ];
  const table = ({ data }) =>
    data.length
      ? html`
          <${Table} label="Checkpoints" columns=${columns} rows=${data} />
        `
      : html`
          <${Empty} title="No checkpoints" />
        `;
  return html`
    <${Card}>
      <${Loaded} resource=${pages}>${table}<//>
      <${Pager} pages=${pages} />
    <//>
  `;
}
