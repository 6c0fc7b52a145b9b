// One conversation with two models: a job's result, and what it started from.
import { LinkButton } from "../components/buttons.js";
import { Empty, Loaded, Loading, Notice, Problem } from "../components/feedback.js";
import { AttachButton, Attachments, useAttachments } from "../components/images.js";
import { Card, PageHeader } from "../components/layout.js";
import { get } from "../lib/api.js";
import { messagesFor, streamAnswer } from "../lib/chat.js";
import { declaredBy, distinctTitle, modelName, scoresSequences } from "../lib/jobs.js";
import { useFreshSignal, useResource } from "../lib/resource.js";
import { setQuery } from "../lib/router.js";
import { html, useEffect, useLayoutEffect, useRef, useShown, useState } from "../lib/ui.js";

const SIDES = { base: "Base", tuned: "Tuned" };
const GROUPS = { alias: "Aliases", job: "Jobs", checkpoint: "Checkpoints", base: "Base models" };

/** The models on offer, and the pair to start with: by default, the newest job and its start. */
async function loadModels(asked, signal) {
  const listed = (await get("models", { signal })).data.filter(
    (each) => !scoresSequences(declaredBy(each.algorithm).head),
  );
  const model = asked
    ? await get(`models/${encodeURIComponent(asked)}`, { signal }).catch((error) => {
        if (error.status !== 404) throw error;
      })
    : (listed.find(({ kind }) => kind === "job") ?? listed[0]);
  if (asked && !model) return { listed, isGone: true };
  const job = model?.job_id ? await get(`jobs/${model.job_id}`, { signal }) : undefined;
  return { listed, tuned: model?.id, base: job?.spec.model, system: job?.spec.data?.system_prompt };
}

export function ChatPage({ query }) {
  const asked = query.get("model");
  // Load once, so that a job which ends meanwhile does not take over the conversation.
  const models = useResource(
    async (signal, before) => before ?? loadModels(asked, signal),
    [asked],
  );
  const shown = useRef(null); // the last pair stays while the next loads, and so does the focus
  shown.current = models.data ?? shown.current;
  const chat = ({ listed, tuned, base, system }) =>
    tuned || listed.length
      ? html`
          <${Chat}
            listed=${listed}
            system=${system}
            models=${{ base: query.get("base") ?? base, tuned }}
          />
        `
      : html`
          <${Card}>
            <${Empty} title="No model to chat with yet">
              <${LinkButton} href="#/new" icon="plus">Start a job<//>
            <//>
          <//>
        `;
  return html`
    <${PageHeader} title="Chat" subtitle="Each message goes to both models. Nothing is kept." />
    ${
      models.data?.isGone &&
      html`
        <div class="gone">
          <${Notice} tone="warn">
            That model was deleted, has not finished training, or is not shared with you. Choose
            another.
          <//>
        </div>
      `
    }
    <${Loaded} resource=${{ ...models, data: shown.current ?? undefined }}>${chat}<//>
  `;
}

function useConversation(models) {
  const [turns, setTurns] = useState([]);
  const freshSignal = useFreshSignal();
  const clear = () => {
    freshSignal();
    setTurns([]);
  };

  function send(prompt, images, { system, ...sampling }) {
    const signal = freshSignal();
    const id = Symbol();
    const sides = Object.keys(SIDES).filter((side) => models[side]);
    const answers = Object.fromEntries(
      sides.map((side) => [side, { text: "", model: models[side] }]),
    );
    setTurns([...turns, { id, prompt, images, answers }]);
    for (const side of sides) {
      const changed = (turn, change) => ({
        ...turn,
        answers: { ...turn.answers, [side]: { ...turn.answers[side], ...change } },
      });
      const update = (change) =>
        setTurns((turns) => turns.map((turn) => (turn.id === id ? changed(turn, change) : turn)));
      const body = {
        ...sampling,
        model: models[side],
        messages: messagesFor(side, system, turns, prompt, images),
      };
      streamAnswer(body, (text, reasoning) => update({ text, reasoning }), signal).then(
        (ending) => update({ ending }),
        (error) => update(signal.aborted ? { ending: "stopped" } : { ending: "error", error }),
      );
    }
  }
  const isBusy = Object.values(turns.at(-1)?.answers ?? {}).some(({ ending }) => !ending);
  return { turns, isBusy, send, clear, stop: freshSignal };
}

/** Keeps the end of the page in view as answers grow, unless the reader has scrolled up. */
function useFollowing(turns) {
  const isFollowing = useRef(true);
  useEffect(() => {
    let before = scrollY;
    function note() {
      const isAtEnd = innerHeight + scrollY >= document.documentElement.scrollHeight - 8;
      if (isAtEnd || scrollY < before) isFollowing.current = isAtEnd;
      before = scrollY;
    }
    addEventListener("scroll", note);
    return () => removeEventListener("scroll", note);
  }, []);
  useLayoutEffect(() => void (isFollowing.current = true), [turns.length]);
  useLayoutEffect(() => {
    if (turns.length && isFollowing.current) scrollTo(0, document.documentElement.scrollHeight);
  }, [turns]);
}

function titleIn(listed, id) {
  const model = listed.find((each) => each.id === id);
  if (!model?.job_id || model.kind === "alias") return modelName(id);
  const jobOf = ({ job_id, name }) => ({ id: job_id, name });
  const title = distinctTitle(jobOf(model), listed.map(jobOf));
  return model.kind === "checkpoint" ? `${title}, step ${model.step}` : title;
}

function Chat({ listed, models, system }) {
  const conversation = useConversation(models);
  useFollowing(conversation.turns);
  const pick = {
    base: (base) => setQuery({ base }),
    tuned: (model) => setQuery({ model, base: null }),
  };
  return html`
    <div class="stack chat">
      <div class="pair">
        ${Object.entries(SIDES).map(
          ([side, label]) => html`
            <${ModelMenu}
              label=${label}
              listed=${listed}
              value=${models[side]}
              onChange=${pick[side]}
            />
          `,
        )}
      </div>
      <${Settings} system=${system} />
      <div
        class="card stack conversation"
        role="log"
        aria-label="Conversation"
        aria-busy=${conversation.isBusy}
      >
        <h2 class="unseen">Conversation</h2>
        ${
          !conversation.turns.length &&
          html`
            <${Empty} title="Ask what the job was meant to teach">
              The first answer waits for its model to load.
            <//>
          `
        }
        ${conversation.turns.map(
          (turn) => html`
            <${Turn} key=${turn.id} listed=${listed} ...${turn} />
          `,
        )}
      </div>
      <${Composer} ...${conversation} hasModel=${Boolean(models.base || models.tuned)} />
    </div>
  `;
}

function ModelMenu({ label, listed, value = "", onChange }) {
  const groups = Map.groupBy(listed, (model) => model.kind);
  return html`
    <label class="field">
      <span>${label} model</span>
      <select value=${value} onChange=${({ target }) => onChange(target.value)}>
        ${
          !listed.some(({ id }) => id === value) &&
          html`
            <option value=${value}>${modelName(value) || "None"}</option>
          `
        }
        ${Object.entries(GROUPS)
          .filter(([kind]) => groups.has(kind))
          .map(
            ([kind, title]) => html`
              <optgroup label=${title}>
                ${groups.get(kind).map(
                  (model) => html`
                    <option value=${model.id}>${titleIn(listed, model.id)}</option>
                  `,
                )}
              </optgroup>
            `,
          )}
      </select>
    </label>
  `;
}

function Turn({ prompt, images, answers, listed }) {
  const notes = { length: "Cut off at the most tokens.", stopped: "Stopped." };
  return html`
    <div class="stack tight turn">
      <${Attachments} images=${images} />
      <p class="said verbatim" hidden=${!prompt}>${prompt}</p>
      <div class="pair">
        ${Object.entries(answers).map(
          ([side, { text, reasoning, ending, error, model }]) => html`
            <div class="answer ${side}" role="group" aria-label="${SIDES[side]} answer">
              <h3>${`${SIDES[side]} · ${titleIn(listed, model)}`}</h3>
              ${
                reasoning &&
                html`
                  <details open>
                    <summary>Reasoning</summary>
                    <small class="verbatim">${reasoning}</small>
                  </details>
                `
              }
              <p class="verbatim">${text}</p>
              ${
                !ending &&
                !text &&
                !reasoning &&
                html`
                  <${Loading}>Waiting for the model…<//>
                `
              }
              ${
                ending === "stop" &&
                !text.trim() &&
                html`
                  <small>The answer is blank. This model will not see this turn again.</small>
                `
              }
              ${
                notes[ending] &&
                html`
                  <small>${notes[ending]}</small>
                `
              }
              ${
                error &&
                html`
                  <${Problem} error=${error} />
                `
              }
            </div>
          `,
        )}
      </div>
    </div>
  `;
}

function Composer({ turns, isBusy, send, stop, clear, hasModel }) {
  const attached = useAttachments();
  function submit(event) {
    event.preventDefault();
    const { message, system, temperature, most } = event.target.elements;
    if (isBusy || !hasModel || !(message.value.trim() || attached.images.length)) return;
    send(message.value, attached.images, {
      system: system.value,
      temperature: temperature.valueAsNumber,
      max_completion_tokens: most.valueAsNumber,
    });
    message.value = "";
    attached.clear();
  }
  function attachPasted(event) {
    const { files, types } = event.clipboardData;
    if (!files.length || types.includes("text/plain")) return; // Copied cells come with a picture.
    event.preventDefault();
    attached.add([...files]);
  }
  function sendOnEnter(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    event.target.form.requestSubmit();
  }
  return html`
    <form id="composer" class="card stack tight composer" onSubmit=${submit}>
      <${Attachments} images=${attached.images} onRemove=${attached.remove} />
      ${
        attached.error &&
        html`
          <${Problem} error=${attached.error} />
        `
      }
      <textarea
        name="message"
        rows="2"
        aria-label="Message"
        onKeyDown=${sendOnEnter}
        onPaste=${attachPasted}
        placeholder="Enter sends. Shift+Enter starts a new line."
      />
      <div class="row">
        <${AttachButton} onFiles=${attached.add} />
        ${
          turns.length > 0 &&
          !isBusy &&
          html`
            <button type="button" onClick=${clear}>Clear</button>
          `
        }
        <div class="row push">
          <button type="button" aria-disabled=${!isBusy} onClick=${stop}>Stop</button>
          <button class="primary" aria-busy=${isBusy} aria-disabled=${!hasModel}>Send</button>
        </div>
      </div>
    </form>
  `;
}

/**
 * The chat settings. They belong to the message form, but sit apart to keep it small on a phone.
 */
function Settings({ system }) {
  return html`
    <div class="row chat-settings">
      <textarea
        form="composer"
        class="grow"
        name="system"
        rows="1"
        aria-label="System prompt"
        placeholder="No system prompt"
        ref=${useShown(system)}
      />
      <label class="row tight">
        Temperature
        <input
          form="composer"
          name="temperature"
          type="number"
          required
          min="0"
          max="2"
          step="any"
          defaultValue="0"
        />
      </label>
      <label class="row tight">
        Most tokens
        <input form="composer" name="most" type="number" required min="1" defaultValue="256" />
      </label>
    </div>
  `;
}
