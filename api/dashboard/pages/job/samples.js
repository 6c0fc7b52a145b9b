// What RL sampled, one step at a time.
import { Empty, Loaded } from "../../components/feedback.js";
import { Card } from "../../components/layout.js";
import { Scores } from "../../components/plan.js";
import { get } from "../../lib/api.js";
import { count, figure } from "../../lib/format.js";
import { useResource } from "../../lib/resource.js";
import { html, useState } from "../../lib/ui.js";

const SPEAKERS = { assistant: "Model", user: "Environment", tool: "Tool" };

export function Samples({ job }) {
  const last = Math.max(job.progress.step, 1);
  // It stays on the step that it opened at, so that the text does not move while it is read.
  const [step, setStep] = useState(last);
  const load = async (signal) =>
    (await get(`jobs/${job.id}/samples`, { signal, query: { step } })).data;
  // The step may be yet to come, or be trained again after a resume.
  const version = `${step} ${step <= job.progress.step} ${job.attempts}`;
  const samples = useResource(load, [job.id], { version });
  const slider = html`
    <input
      type="range"
      aria-label="Step"
      min="1"
      max=${last}
      value=${step}
      onInput=${({ target }) => setStep(target.valueAsNumber)}
    />
    <button type="button" aria-disabled=${step === last} onClick=${() => setStep(last)}>
      Latest
    </button>
  `;
  const list = (found) =>
    found.length
      ? html`
          <div class="stack wide">
            ${[...Map.groupBy(found, ({ prompt }) => prompt)].map(group)}
          </div>
        `
      : html`
          <${Empty} title="This step has not been trained" />
        `;
  return html`
    <${Card}
      title="Step ${count(samples.data?.[0]?.step ?? step)} of ${count(last)}"
      actions=${slider}
    >
      <${Loaded} resource=${samples}>${list}<//>
    <//>
  `;
}

function group([prompt, samples]) {
  return html`
    <div class="stack tight">
      <p class="verbatim name">${prompt}</p>
      ${samples
        .toSorted((a, b) => b.reward - a.reward)
        .map(
          ({ id, completion, reward, scores, turns, ending }) => html`
            <div key=${id} class="answer">
              <div class="row spread">
                <h3>Reward ${figure(reward)}</h3>
                <${Scores} scores=${scores} />
              </div>
              ${turns.length
                ? episode(turns, ending)
                : html`
                    <p class="verbatim">${completion}</p>
                  `}
            </div>
          `,
        )}
    </div>
  `;
}

/** Every turn of an episode, and the limit that ended it, if one did. */
function episode(turns, ending) {
  return html`
    <ol class="episode">
      ${turns.map(
        ({ role, name, content }) => html`
          <li class=${role}>
            <h3>${SPEAKERS[role]}${name && `: ${name}`}</h3>
            <p class="verbatim">${content}</p>
          </li>
        `,
      )}
    </ol>
    ${ending !== "done" &&
    html`
      <p class="note">
        The episode ended at the limit${" "}
        <code>${ending}</code>
      </p>
    `}
  `;
}
