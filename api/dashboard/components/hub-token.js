import { get, remove } from "../lib/api.js";
import { dateTime } from "../lib/format.js";
import { useResource } from "../lib/resource.js";
import { html } from "../lib/ui.js";
import { Action } from "./buttons.js";
import { confirmDanger, openDialog } from "./dialog.js";
import { Loaded } from "./feedback.js";
import { Card } from "./layout.js";

const PATH = "users/me/hub-token";

function describe({ status, created_at }) {
  if (status === "none") return "Store a token of your own to use gated and private models.";
  if (status === "unreadable") return "The service has lost its key to your token. Store it again.";
  return `Your plans, jobs and chat use the token that you stored on ${dateTime(created_at)}.`;
}

export function HubTokenCard() {
  const stored = useResource((signal) => get(PATH, { signal }), []);
  const hasOne = stored.data && stored.data.status !== "none";
  const askForToken = () =>
    openDialog({
      title: "Store your Hugging Face token",
      body: html`
        <p>It is stored encrypted, and never shown again. Read access is enough.</p>
        <label class="field">
          <span>Token</span>
          <input name="token" type="password" required autocomplete="off" placeholder="hf_…" />
        </label>
      `,
      action: "Store it",
      submit: (body) => get(PATH, { method: "PUT", body }).then(stored.reload),
    });
  const askToRemove = () =>
    confirmDanger(
      "Remove your Hugging Face token?",
      "Your jobs and chat lose the models and data sets that only this token may read.",
      "Remove",
      () => remove(PATH).then(stored.reload),
    );
  const actions = html`
    <${Action} run=${askForToken}>${hasOne ? "Replace the token" : "Add a token"}<//>
    ${
      hasOne &&
      html`
        <${Action} run=${askToRemove}>Remove the token<//>
      `
    }
  `;
  return html`
    <${Card} title="Hugging Face token" actions=${actions}>
      <${Loaded} resource=${stored}>
        ${(token) => html`
          <p>${describe(token)}</p>
        `}
      <//>
    <//>
  `;
}
