import { askForAlias } from "../../components/alias-parts.js";
import { Action, IconAction, LinkButton } from "../../components/buttons.js";
import { confirmDanger, openDialog } from "../../components/dialog.js";
import { patch, post, remove } from "../../lib/api.js";
import { bytes, count, words } from "../../lib/format.js";
import {
  hasEnded,
  hasModel,
  isClassifier,
  PREDICTING,
  titleOf,
  writesText,
} from "../../lib/jobs.js";
import { goBackTo, href } from "../../lib/router.js";
import { mayChange, useMe } from "../../lib/session.js";
import { html } from "../../lib/ui.js";

export function Controls({ job, reload }) {
  const isOwn = mayChange(useMe(), job);
  return html`
    ${
      hasModel(job) &&
      writesText(job) &&
      html`
        <${LinkButton} href=${href("chat", { model: job.id })} icon="chat" isPrimary>Chat<//>
        <${LinkButton} href=${href("new", { model: job.id, algorithm: PREDICTING })} icon="jobs">
          Predict
        <//>
        <${LinkButton} href=${href("new", { model: job.id })} icon="play">Train on<//>
      `
    }
    ${
      hasModel(job) &&
      isClassifier(job) &&
      html`
        <${LinkButton} href=${href("new", { model: job.id, algorithm: PREDICTING })} icon="jobs">
          Predict
        <//>
      `
    }
    ${
      hasModel(job) &&
      html`
        <${Action} icon="alias" run=${() => askForAlias(titleOf(job), job.id)}>Set alias<//>
      `
    }
    <${LinkButton} href=${href("new", { clone: job.id })} icon="copy">Clone<//>
    ${
      isOwn &&
      html`
        <${OwnersControls} job=${job} reload=${reload} />
      `
    }
  `;
}

function nextMove(job) {
  if (job.status === "succeeded") return undefined;
  if (hasEnded(job)) return { verb: "retry", icon: "retry" };
  const isHeld = job.status === "paused" || job.stopping === "pause";
  return isHeld ? { verb: "resume", icon: "play" } : { verb: "pause", icon: "pause" };
}

function OwnersControls({ job, reload }) {
  const send = (verb) => post(`jobs/${job.id}/${verb}`).then(reload);
  const move = nextMove(job);
  const makeMove = () =>
    job.error?.code === "time_limit" ? askForMoreTime(job, reload) : send(move.verb);
  const cancel = () =>
    confirmDanger(
      `Cancel ${titleOf(job)}?`,
      "It stops at once. Its checkpoints stay, and it can be retried from the last.",
      "Cancel the job",
      () => send("cancel"),
    );
  const discard = () =>
    confirmDanger(
      `Delete ${titleOf(job)}?`,
      `Its checkpoints and exports (${bytes(job.stored_bytes)}) go for good.`,
      "Delete",
      () => remove(`jobs/${job.id}`).then(() => goBackTo("jobs")),
    );
  return html`
    ${
      move &&
      html`
        <${Action} icon=${move.icon} run=${makeMove}>${words(move.verb)}<//>
      `
    }
    <${Action} run=${() => askForChanges(job, reload)}>Settings<//>
    ${
      hasEnded(job)
        ? html`
            <${IconAction} icon="trash" label="Delete the job" run=${discard} />
          `
        : html`
            <${Action} icon="close" run=${cancel}>Cancel<//>
          `
    }
  `;
}

/** Retries a job that has reached its time limit, under a new one. */
export function askForMoreTime(job, done) {
  const used = Math.ceil(job.device_seconds / (job.plan?.device.count ?? 1));
  const limit = job.spec.resources.time_limit_seconds;
  const proposed = limit == null ? "" : limit > used ? limit : used * 2;
  async function submit({ limit }) {
    await patch(`jobs/${job.id}`, { time_limit_seconds: Number(limit) || null });
    await post(`jobs/${job.id}/retry`).then(done);
  }
  const body = html`
    <label class="field">
      <span>Time limit, in seconds</span>
      <input
        name="limit"
        type="number"
        min=${used + 1}
        placeholder="None"
        defaultValue=${proposed}
      />
    </label>
    <small>
      The ${count(used)} s that it has used count toward this. Leave it empty for no limit.
    </small>
  `;
  openDialog({ title: "Raise the limit and retry", body, action: "Retry", submit });
}

function askForChanges(job, done) {
  const { priority, time_limit_seconds: limit } = job.spec.resources;
  const queueing =
    job.status !== "succeeded" &&
    html`
      <div class="fields">
        <label class="field">
          <span>Priority</span>
          <select name="priority">
            ${["low", "normal", "high"].map(
              (each) => html`
                <option selected=${each === priority}>${each}</option>
              `,
            )}
          </select>
        </label>
        <label class="field">
          <span>Time limit, in seconds</span>
          <input
            name="limit"
            type="number"
            min="1"
            placeholder="None"
            defaultValue=${limit ?? ""}
          />
        </label>
      </div>
    `;
  const body = html`
    <label class="field">
      <span>Name</span>
      <input name="name" maxlength="200" defaultValue=${job.name ?? ""} />
    </label>
    <label class="toggle">
      <input type="checkbox" name="shared" defaultChecked=${job.shared} />
      Share with the team, along with its first rows, log and weights
    </label>
    ${queueing}
  `;
  function submit(fields) {
    const change = { shared: "shared" in fields };
    if (fields.name !== (job.name ?? "")) change.name = fields.name || null;
    if (queueing && fields.priority !== priority) change.priority = fields.priority;
    if (queueing && fields.limit !== `${limit ?? ""}`)
      change.time_limit_seconds = Number(fields.limit) || null;
    return patch(`jobs/${job.id}`, change).then(done);
  }
  openDialog({ title: "Settings", body, action: "Save", submit });
}
