// Requests a plan, and shows it beside the form.
import { Empty, Loaded, Loading, Notice, Problem } from "../../components/feedback.js";
import { Plan, Rejections } from "../../components/plan.js";
import { get, post } from "../../lib/api.js";
import { sleep, useResource } from "../../lib/resource.js";
import { html, useState } from "../../lib/ui.js";
import { withFix } from "./draft.js";
import { MappingOffer } from "./mapping.js";

/**
 * Makes a plan. Aborting cancels it: by closing the connection, or by its id once that is known.
 */
export async function makePlan(spec, signal) {
  let plan = await post("plans", spec, { signal });
  // It may have ended meanwhile, and nobody waits for the answer any more.
  const cancel = () => post(`plans/${plan.id}/cancel`).catch(() => {});
  signal.addEventListener("abort", cancel);
  try {
    while (plan.status !== "succeeded") {
      await sleep(1);
      plan = await get(`plans/${plan.id}`, { signal });
    }
    return plan;
  } finally {
    signal.removeEventListener("abort", cancel);
  }
}

export function Outcome({ spec, plan, error, planning, isStale, blockedBy, onChooseColumns }) {
  const isPlanning = planning !== undefined;
  const suggested = !isStale && (blockedBy ?? plan?.suggested_columns);
  if (!plan && !error && !isPlanning && !suggested) {
    return html`
      <${Empty} title="No plan yet">
        A plan reads all of the data with the model's tokenizer, and shows what would be trained. It
        takes no device.
      <//>
    `;
  }
  return html`
    <div class="stack">
      ${
        isPlanning &&
        html`
          <${Loading}>Reading the data…<//>
        `
      }
      ${
        isStale &&
        !isPlanning &&
        html`
          <${Notice}>The spec has changed since. Press Plan again.<//>
        `
      }
      ${
        suggested &&
        html`
          <${MappingOffer}
            data=${spec.data}
            suggested=${suggested}
            isBlocking=${Boolean(blockedBy)}
            onChoose=${onChooseColumns}
          />
        `
      }
      ${
        error &&
        html`
          <${Problem} error=${error} />
        `
      }
      ${
        !isStale &&
        error?.code === "invalid_row" &&
        html`
          <${AllBadRows} spec=${spec} />
        `
      }
      ${
        plan &&
        html`
          <${Plan} plan=${plan} />
        `
      }
    </div>
  `;
}

/** Lists all bad rows by planning with `on_bad_row: skip`. An error names only the first. */
function AllBadRows({ spec }) {
  const [isAsked, setAsked] = useState(false);
  const skipping = withFix(spec, { field: "data.on_bad_row", value: "skip" });
  const load = async (signal, before) =>
    before ?? (isAsked ? makePlan(skipping, signal) : undefined);
  const plan = useResource(load, [isAsked]);
  return isAsked
    ? html`
        <${Loaded} resource=${plan}>
          ${(plan) => html`
            <${Rejections} plan=${plan} />
          `}
        <//>
      `
    : html`
        <div><button type="button" onClick=${() => setAsked(true)}>Find all bad rows</button></div>
      `;
}
