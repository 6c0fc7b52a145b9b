// The layout of the form. The essential fields are placed by name. Every other field of the schema,
// including any new one, goes into a collapsible group.
import { FixButtons } from "../../components/feedback.js";
import { Card } from "../../components/layout.js";
import { get } from "../../lib/api.js";
import { words } from "../../lib/format.js";
import { declaredBy } from "../../lib/jobs.js";
import { useResource } from "../../lib/resource.js";
import { html } from "../../lib/ui.js";
import { Columns } from "./columns.js";
import { Field, Fields, Fold, MemberFields, Menu, TagMenu } from "./fields.js";
import { child, children, memberFields, switchKind, tagOf } from "./nodes.js";
import { Source } from "./source.js";

const PLACED = ["model", "name", "data", "algorithm", "lora", "quantization", "training"];
const FIRST_OF_TRAINING = ["epochs", "learning_rate", "batch_size", "max_length"];
const SOURCES = { train: "Training data", eval: "Held-out data" };

export function SpecForm({ root, exampleModel }) {
  const [model, name, nullableData, algorithm, lora, quantization, training] = PLACED.map((key) =>
    child(root, key),
  );
  const data = { ...nullableData, shape: { ...nullableData.shape, nullable: false } };
  const others = Object.groupBy(children(root, PLACED), ({ shape }) =>
    ["section", "list"].includes(shape.kind) ? shape.kind : "plain",
  );
  const ofData = children(data, ["train", "eval", "columns"]);
  // If a job does not train, its training fields go into the groups, where they can be cleared.
  const { trains, mainData, answersRows } = declaredBy(tagOf(algorithm));
  const shownSources = mainData ? [mainData] : [];
  const foldedSources = Object.keys(SOURCES).filter((key) => !shownSources.includes(key));
  const labels = answersRows ? { ...SOURCES, [mainData]: "Rows to answer" } : SOURCES;
  const source = (key) => html`
    <${Source} key=${key} node=${child(data, key)} label=${labels[key]} />
  `;
  const firstOfTraining = trains ? FIRST_OF_TRAINING : [];
  return html`
    <${Card} title="Model and data">
      <div class="stack">
        <${Field} node=${model} list="models" placeholder="A hub id, a folder or a job" />
        <${Models} example=${exampleModel} />
        ${shownSources.map(source)}
        <${Columns} data=${data} />
        <${Field} node=${name} placeholder="Optional" help="" />
      </div>
    <//>
    <${Card} title="Method">
      <div class="stack">
        <${TagMenu} node=${algorithm} />
        <${MemberFields} node=${algorithm} />
        <div class="fields">
          ${
            (trains || lora.value !== undefined) &&
            html`
              <${Weights} node=${lora} />
            `
          }
          <${TagMenu} node=${quantization} />
        </div>
        ${
          trains &&
          html`
            <${FirstOfTraining} training=${training} />
          `
        }
      </div>
    <//>
    <${Card} title="Everything else">
      <${Fold} title="Data" nodes=${[...foldedSources.map((key) => child(data, key)), ...ofData]}>
        ${foldedSources.map(source)}
        <${Fields} nodes=${ofData} />
      <//>
      ${
        lora.value !== null &&
        html`
          <${Fold} title="LoRA" nodes=${children(lora)} />
        `
      }
      ${
        memberFields(quantization).length > 0 &&
        html`
          <${Fold} title="Quantization" nodes=${memberFields(quantization)} />
        `
      }
      <${Fold} title="Training" nodes=${children(training, firstOfTraining)} />
      ${others.section?.map(
        (node) => html`
          <${Fold} title=${words(node.path[0])} nodes=${children(node)} />
        `,
      )}
      ${others.list?.map(
        (node) => html`
          <${Fold} title=${words(node.path[0])} nodes=${[node]} />
        `,
      )}
      <${Fold} title="Precision, template, exports and labels" nodes=${others.plain} />
    <//>
  `;
}

function FirstOfTraining({ training }) {
  const steps = training.value?.max_steps;
  const ignored =
    steps != null &&
    html`
      <p class="note">Ignored, because Max steps is set to ${JSON.stringify(steps)}.</p>
      <${FixButtons} fixes=${[{ field: "training.max_steps", value: null }]} />
    `;
  return html`
    <div class="fields">
      ${FIRST_OF_TRAINING.map(
        (key) => html`
          <${Field} key=${key} node=${child(training, key)} note=${key === "epochs" && ignored} />
        `,
      )}
    </div>
  `;
}

function Weights({ node }) {
  const options = [
    [undefined, "Default"],
    ["lora", "A LoRA adapter"],
    [null, "All weights"],
  ];
  return html`
    <${Menu}
      node=${node}
      label="What trains"
      options=${options}
      value=${node.value && "lora"}
      help="By default a LoRA adapter, or whatever the job that it starts from trained."
      onChange=${(choice) => switchKind(node, node.value && "lora", choice, choice && {})}
    />
  `;
}

function Models({ example }) {
  const { data } = useResource((signal) => get("models", { signal }), []);
  const known = (data?.data ?? []).filter(
    ({ id, kind }) => kind !== "checkpoint" && id !== example,
  );
  return html`
    <datalist id="models">
      <option value=${example} />
      ${known.map(
        ({ id, name }) => html`
          <option value=${id}>${name}</option>
        `,
      )}
    </datalist>
  `;
}
