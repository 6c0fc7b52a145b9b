// What a job will train on, and what that takes.
import { getAll } from "../lib/api.js";
import { bytes, compact, count, duration, figure, percent, plural } from "../lib/format.js";
import { useResource } from "../lib/resource.js";
import { html, useState } from "../lib/ui.js";
import { fixesOf } from "../lib/wording.js";
import { Loaded, Message, Notice, Prose } from "./feedback.js";
import { Thumbnail } from "./images.js";
import { LabelCounts } from "./labels.js";
import { Facts, Meter } from "./layout.js";
import { RowsOnLines } from "./rows.js";
import { PlannedSources } from "./sources.js";

const LINES_SHOWN = 10;
const asCode = (name) => `\`${name}\``;

export function Plan({ plan }) {
  return html`
    <div class="stack plan">
      <${Figures} plan=${plan} />
      <${PlannedSources} plan=${plan} />
      ${plan.warnings.map(
        (text) => html`
          <${Notice} tone="warn"><${Message} text=${text} fixes=${fixesOf(text, plan.fixes)} /><//>
        `,
      )}
      <${Rejections} plan=${plan} />
      ${
        plan.labels?.length > 0 &&
        html`
          <${LabelCounts} labels=${plan.labels} />
        `
      }
      ${
        plan.lora &&
        html`
          <${Adapter} lora=${plan.lora} />
        `
      }
      <${Memory} plan=${plan} />
      ${
        plan.preview.length > 0 &&
        html`
          <${Preview} rows=${plan.preview} />
        `
      }
      ${
        plan.grader_preview.length > 0 &&
        html`
          <${GraderPreview} rows=${plan.grader_preview} />
        `
      }
    </div>
  `;
}

function Figures({ plan }) {
  const { rows, tokens, lengths, truncation, spec } = plan;
  const adapted = plan.lora ? `in ${plural(plan.lora.modules.length, "module")}` : plan.dtype;
  const isCapped = rows.read >= (spec.data?.max_rows ?? Infinity);
  const items = [
    [
      "Rows used",
      `${count(rows.used)} of ${isCapped ? "the first " : ""}${count(rows.read)}`,
      plan.prediction
        ? `${count(plan.prediction.references)} with a reference`
        : `${count(rows.eval)} held out`,
    ],
    ["Tokens", compact(tokens.total), `${compact(tokens.trained)} trained`],
    Boolean(plan.images) && [
      "Images",
      count(plan.images.count),
      `up to ${plural(plan.images.most_tokens, "token")} each`,
    ],
    [
      "Longest row",
      plural(lengths.max, "token"),
      `median ${count(lengths.p50)}, ${count(truncation.rows)} cut`,
    ],
    !plan.prediction && [
      "Steps",
      count(plan.steps),
      plan.steps > 0 && `learning rate ${figure(spec.training.learning_rate)}`,
    ],
    !plan.prediction && [
      "Trained weights",
      `${compact(plan.trainable_parameters)} of ${compact(plan.parameters)}`,
      adapted,
    ],
    ["Disk", bytes(plan.disk_bytes), "at most"],
  ];
  if (plan.evaluation?.completion_kind) {
    const { prompts, completion_kind: kind } = plan.evaluation;
    const shown = kind === "json" ? "JSON" : kind.replace("_", " ");
    items.push(["Report", plural(prompts, "answer"), `compared as ${shown}`]);
  }
  if (plan.estimated_seconds != null) {
    const basis = plan.estimate_basis === "earlier_jobs" ? "from earlier jobs" : "a rough guess";
    items.push(["Time", `about ${duration(plan.estimated_seconds)}`, basis]);
  }
  return html`
    <${Facts} items=${items} />
  `;
}

/** Shows the experts' rank and the modules that are not adapted. Older plans have neither. */
function Adapter({ lora: { expert_rank: rank, not_adapted: reasons = {} } }) {
  const groups = Map.groupBy(Object.keys(reasons), (name) => reasons[name]);
  if (!rank && !groups.size) return null;
  return html`
    <div class="stack tight" role="group" aria-label="Adapter">
      <h3>The adapter</h3>
      ${
        rank &&
        html`
          <small>Each routed expert is adapted at rank ${rank}.</small>
        `
      }
      ${[...groups].map(
        ([reason, names]) => html`
          <small>
            <${Prose} text=${`Not on ${names.map(asCode).join(", ")}: ${reason}.`} />
          </small>
        `,
      )}
    </div>
  `;
}

export function Rejections({ plan }) {
  return plan.rejections.map(
    (each, index) => html`
      <${Rejection} key=${`${plan.id} ${index}`} plan=${plan} ...${each} />
    `,
  );
}

/** Returns the reading options of one source, with its `file` if it is an upload. */
function sourceOf({ spec: { data }, sources }, field, name) {
  const given = data[field];
  if (!Array.isArray(given)) return { ...data, file: typeof given === "string" && given };
  const index = sources.filter((each) => each.source === field).findIndex((s) => s.name === name);
  const own = Object.entries(given[index] ?? {}).filter(([, value]) => value != null);
  return { ...data, ...Object.fromEntries(own) };
}

function Rejection({ plan, source, source_name: name, reason, rows, lines }) {
  const [isOpen, setOpen] = useState(false);
  const noun = source === "eval" && !plan.prediction ? "held-out row" : "row";
  const where = lines.slice(0, LINES_SHOWN).join(", ") + (rows > LINES_SHOWN ? ", …" : "");
  const { file, ...options } = sourceOf(plan, source, name);
  const all = () =>
    file
      ? html`
          <${RowsOnLines} file=${file} data=${options} lines=${lines} />
        `
      : html`
          <small>${lines.join(", ")}</small>
        `;
  return html`
    <${Notice} tone="warn">
      <strong>${plural(rows, noun)} ${plan.prediction ? "left unanswered" : "left out"}.</strong>
      <${Message} text=${reason} fixes=${fixesOf(reason, plan.fixes)} />
      <small>${rows === 1 ? "Line" : "Lines"} ${where}${name && ` of ${name}`}</small>
      <details onToggle=${({ target }) => setOpen(target.open)}>
        <summary>
          ${lines.length < rows ? `Show the first ${count(lines.length)}` : "Show them"}
        </summary>
        ${isOpen && all()}
      </details>
    <//>
  `;
}

function Memory({ plan }) {
  const workers = useResource((signal) => getAll("workers", { signal }), [plan.id]);
  const { kind, count: needed, memory_bytes: peak } = plan.device;
  const bars = (workers) => {
    const devices = workers
      .flatMap((worker) => worker.devices)
      .filter((each) => each.kind === kind);
    const alike = Map.groupBy(devices, (device) => `${device.name} ${device.memory_bytes}`);
    if (!alike.size)
      return html`
        <small>No live worker has a device of this kind.</small>
      `;
    return [...alike.values()].map(
      (group) => html`
        <${MemoryBar} peak=${peak} devices=${group} />
      `,
    );
  };
  return html`
    <div class="stack tight">
      <h3>Memory: about ${bytes(peak)}${needed > 1 && ` on each of ${needed} devices`}</h3>
      <${Loaded} resource=${workers}>${bars}<//>
    </div>
  `;
}

function MemoryBar({ peak, devices }) {
  const [{ name, memory_bytes: total }] = devices;
  const share = peak / total;
  return html`
    <div>
      <${Meter} share=${share} label="Memory on ${name}" tone="tall ${share > 1 ? "bad" : ""}" />
      <small class="row spread">
        <span>${devices.length > 1 && `${devices.length} × `}${name}</span>
        <span>${share > 1 ? "Does not fit in" : `${percent(share)} of`} ${bytes(total)}</span>
      </small>
    </div>
  `;
}

function Preview({ rows }) {
  function span({ text, trained, image }) {
    if (image) {
      return html`
        <${Thumbnail} url=${image.thumbnail} label=${text} />
      `;
    }
    return trained
      ? html`
          <mark>${text}</mark>
        `
      : text;
  }
  return html`
    <div class="stack tight">
      <h3>The first rows, as the model gets them</h3>
      ${
        rows.some(({ spans }) => spans.some(({ trained }) => trained)) &&
        html`
          <small>
            <mark>Underlined tokens are trained</mark>
            ; the rest are only read.
          </small>
        `
      }
      ${rows.map(
        ({ line, source_name: name, side, label, spans }) => html`
          <figure class="preview">
            <figcaption>
              Line ${line}${name && ` of ${name}`}${(side ?? label) && ` · ${side ?? label}`}
            </figcaption>
            <pre tabindex="0">${spans.map(span)}</pre>
          </figure>
        `,
      )}
    </div>
  `;
}

function GraderPreview({ rows }) {
  return html`
    <div class="stack tight">
      <h3>The graders, tried on those rows</h3>
      ${rows.map(
        ({ line, answer, scores }) => html`
          <figure class="preview">
            <figcaption class="row spread">
              Line ${line}
              <${Scores} scores=${scores} />
            </figcaption>
            <pre tabindex="0">${answer}</pre>
          </figure>
        `,
      )}
    </div>
  `;
}

export function Scores({ scores }) {
  return html`
    <span class="row tight">
      ${Object.entries(scores).map(
        ([name, score]) => html`
          <span class="badge">${name} ${figure(score)}</span>
        `,
      )}
    </span>
  `;
}
