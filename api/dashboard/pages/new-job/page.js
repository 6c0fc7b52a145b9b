import { Action, Segments } from "../../components/buttons.js";
import { ApplyFix, Loaded, Notice } from "../../components/feedback.js";
import { PageHeader } from "../../components/layout.js";
import { post } from "../../lib/api.js";
import { useFreshSignal, useResource } from "../../lib/resource.js";
import { go, setQuery } from "../../lib/router.js";
import { html, useEffect, useMemo, useRef, useState } from "../../lib/ui.js";
import { copyAsCurl } from "./curl.js";
import { BLANK, DRAFT, firstSpec, withFix, withSuitableEpochs } from "./draft.js";
import { Fault, Offers } from "./fields.js";
import { SpecForm } from "./form.js";
import { JsonView } from "./json-view.js";
import { quickSpec, withColumns } from "./mapping.js";
import { forgetSetAside } from "./nodes.js";
import { makePlan, Outcome } from "./outcome.js";
import { loadSchema } from "./schema.js";

export function NewJobPage({ query }) {
  const origin = useRef("");
  if (query.size) origin.current = query.toString();
  const load = async (signal, before) => {
    if (before) return before;
    const [schema, start] = await Promise.all([loadSchema(signal), firstSpec(query, signal)]);
    // A reload now finds the draft, with its edits.
    setQuery(Object.fromEntries(Array.from(query.keys(), (key) => [key, null])));
    forgetSetAside();
    return { ...schema, ...start };
  };
  const start = useResource(load, [origin.current]);
  return html`
    <${Loaded} resource=${start}>
      ${(data) => html`
        <${Editor} ...${data} />
      `}
    <//>
  `;
}

/** The field that `param` names or, if the form has none, the nearest one around it. */
function fieldFor(form, param) {
  const around = [...form.querySelectorAll("[data-path]")].filter(({ dataset: { path } }) =>
    `${param}.`.startsWith(`${path}.`),
  );
  const within = () => form.querySelector(`[data-path^="${CSS.escape(param)}."]`);
  return around.sort((a, b) => b.dataset.path.length - a.dataset.path.length)[0] ?? within();
}

function unfold(field) {
  for (let fold = field; (fold = fold.parentElement.closest("details"));) fold.open = true;
}

function reveal(field) {
  unfold(field);
  field.querySelector("input, select, textarea, button")?.focus({ preventScroll: true });
  field.scrollIntoView({ block: "center" });
}

// crypto.randomUUID is missing on plain http.
const randomKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

function Editor({ shape, exampleModel, first, isDraft }) {
  const [spec, update] = useState(first);
  const [view, setView] = useState("form");
  const [outcome, setOutcome] = useState({});
  const form = useRef(null);
  const freshSignal = useFreshSignal();
  const text = JSON.stringify(spec);
  // If Submit is pressed again after a lost response, this key makes it return the same job.
  const idempotencyKey = useMemo(randomKey, [text]);
  useEffect(() => sessionStorage.setItem(DRAFT, text), [text]);

  function refused(error, { isAskedFor }) {
    const field = error.param ? fieldFor(form.current, error.param) : undefined;
    const message = error.message.replace(`${error.param}: `, "");
    setOutcome({
      of: text,
      error,
      fault: field && { path: field.dataset.path, message, fixes: error.fixes },
    });
    if (field) (isAskedFor ? reveal : unfold)(field);
  }

  async function plan(options) {
    if (outcome.planning === text) return;
    const signal = freshSignal();
    setOutcome(({ plan, of }) => ({ plan, of, planning: text }));
    try {
      setOutcome({ of: text, plan: await makePlan(spec, signal) });
    } catch (error) {
      if (!signal.aborted) refused(error, options);
    }
  }

  /** The mapping that a plan suggests. If none can be made, the job itself will say why. */
  async function suggestedColumns(signal) {
    if (outcome.of === text && outcome.plan) return outcome.plan.suggested_columns;
    const quick = quickSpec(spec);
    return quick && (await makePlan(quick, signal).catch(() => null))?.suggested_columns;
  }

  function changeAndPlan(changed) {
    update(changed);
    setOutcome({});
    setFixesApplied(fixesApplied + 1);
  }

  function applyFix(fix) {
    changeAndPlan(withFix(spec, fix));
    const field = fieldFor(form.current, fix.field);
    if (field) unfold(field);
  }

  async function submit() {
    if (!form.current.reportValidity()) return;
    const signal = freshSignal();
    const blockedBy = await suggestedColumns(signal);
    if (signal.aborted) return;
    if (blockedBy) {
      setOutcome({ of: text, plan: isStale ? undefined : outcome.plan, blockedBy });
      return;
    }
    try {
      const job = await post("jobs", spec, { headers: { "Idempotency-Key": idempotencyKey } });
      sessionStorage.removeItem(DRAFT);
      go(`jobs/${job.id}`);
    } catch (error) {
      refused(error, { isAskedFor: true });
    }
  }

  function clear() {
    freshSignal();
    forgetSetAside();
    update(BLANK);
    setOutcome({});
  }

  const isStale = outcome.of !== text;
  // A plan reads all the data, so it starts by itself only when data is picked or a model is
  // entered.
  const source = spec.data?.train ?? spec.data?.eval;
  const picked = typeof source === "string" ? source : source?.sample;
  const [modelsEntered, setModelsEntered] = useState(0);
  const noteModel = ({ target }) =>
    target.closest('[data-path="model"]') && setModelsEntered(modelsEntered + 1);
  useEffect(() => {
    if (picked && spec.model && view === "form" && isStale) plan({ isAskedFor: false });
  }, [picked, modelsEntered]);
  const [fixesApplied, setFixesApplied] = useState(0);
  useEffect(() => {
    if (fixesApplied && source && spec.model) plan({ isAskedFor: true });
  }, [fixesApplied]);
  const offers = isStale ? [] : ((outcome.error ?? outcome.plan)?.fixes ?? []);

  const askForPlan = () => form.current.reportValidity() && void plan({ isAskedFor: true });
  const root = {
    path: [],
    shape,
    value: spec,
    update: (change) => update((spec) => withSuitableEpochs(spec, change(spec) ?? {})),
  };
  return html`
    <${PageHeader}
      title="New job"
      subtitle="Only a model and data are needed. The plan shows the rest before anything trains."
    >
      <button type="button" class="link" onClick=${clear}>Clear</button>
      <${Segments}
        label="View"
        options=${{ form: "Form", json: "JSON" }}
        value=${view}
        onChange=${(view) => form.current.reportValidity() && setView(view)}
      />
    <//>
    <${ApplyFix.Provider} value=${applyFix}>
      <div class="editor">
        <form
          ref=${form}
          class="stack"
          aria-label="Job spec"
          onSubmit=${(event) => {
            event.preventDefault();
            askForPlan();
          }}
          onChange=${noteModel}
          onInvalidCapture=${({ target }) => unfold(target)}
        >
          ${
            isDraft &&
            spec === first &&
            html`
              <${Notice}>This is the draft that you left in this tab. Clear starts afresh.<//>
            `
          }
          <${Fault.Provider} value=${isStale ? undefined : outcome.fault}>
            <${Offers.Provider} value=${offers}>
              ${
                view === "form"
                  ? html`
                      <${SpecForm} root=${root} exampleModel=${exampleModel} />
                    `
                  : html`
                      <${JsonView} spec=${spec} onChange=${update} />
                    `
              }
            <//>
          <//>
          <button hidden />
        </form>
        <section class="card plan-panel" aria-label="Plan">
          <header>
            <${Action} run=${askForPlan}>Plan<//>
            <${Action} icon="code" run=${() => form.current.reportValidity() && copyAsCurl(spec)}>
              Copy as curl
            <//>
            <${Action} class="primary push" run=${submit}>Submit<//>
          </header>
          <${Outcome}
            ...${outcome}
            spec=${spec}
            isStale=${isStale}
            onChooseColumns=${(columns) => changeAndPlan(withColumns(spec, columns))}
          />
        </section>
      </div>
    <//>
  `;
}
