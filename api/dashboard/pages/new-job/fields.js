// The controls for each shape of the schema.
import { IconAction, Toggle } from "../../components/buttons.js";
import { FixButtons, Message, Prose } from "../../components/feedback.js";
import { Icon } from "../../components/icon.js";
import { words } from "../../lib/format.js";
import { algorithmName } from "../../lib/jobs.js";
import {
  createContext,
  html,
  useContext,
  useId,
  useLayoutEffect,
  useProblem,
  useRef,
  useState,
} from "../../lib/ui.js";
import { fieldLabel } from "../../lib/wording.js";
import { CODECS } from "./codecs.js";
import {
  children,
  forgetSetAside,
  item,
  memberFields,
  retag,
  set,
  switchKind,
  tagOf,
} from "./nodes.js";

/** The API's last refusal, as `{path, message, fixes}`. */
export const Fault = createContext(undefined);
/** The fixes that the plan's warnings or the last refusal propose. */
export const Offers = createContext([]);

const labelOf = ({ path }) => fieldLabel(path.at(-1));
const optionName = (option) => ({ true: "yes", false: "no" })[option] ?? option;
/** The schema's descriptions say "null" where the form has an empty field. */
const inFormsWords = (help) =>
  help.replace(/\bNull\b/g, "The default").replace(/\bnull\b/g, "empty");

/** A label, help and any error around a control. Its child gets the attributes that tie them. */
export function Frame({
  node,
  label = labelOf(node),
  help = node.shape.description,
  isGroup,
  isWide,
  problem,
  note,
  children,
}) {
  const id = useId();
  const path = node.path.join(".");
  const fault = useContext(Fault);
  const error = problem ?? (fault?.path === path && fault.message);
  const offers = useContext(Offers).filter(({ field }) => field === path);
  const ties = { id, "aria-describedby": `${id}-about`, "aria-invalid": Boolean(error) };
  const about = html`
    <div id="${id}-about">
      ${
        error
          ? html`
              <div class="error">
                <${Message} text=${error} fixes=${problem ? [] : fault.fixes} />
              </div>
            `
          : html`
              <${FixButtons} fixes=${offers} />
            `
      }
      ${note}
      ${
        help &&
        html`
          <small><${Prose} text=${inFormsWords(help)} /></small>
        `
      }
    </div>
  `;
  return isGroup
    ? html`
        <fieldset class="field whole" data-path=${path}>
          <legend>${label}</legend>
          ${about}${children}
        </fieldset>
      `
    : html`
        <div class=${isWide ? "field whole" : "field"} data-path=${path}>
          <label for=${id}>${label}</label>
          ${children(ties)}${about}
        </div>
      `;
}

export function Fields({ nodes }) {
  if (!nodes.length) return null;
  return html`
    <div class="fields">
      ${nodes.map(
        (node) => html`
          <${Field} key=${node.path.join()} node=${node} />
        `,
      )}
    </div>
  `;
}

export function Field(props) {
  const controls = {
    section: Section,
    tagged: Tagged,
    list: List,
    choice: Choice,
    choices: Choices,
  };
  return html`
    <${controls[props.node.shape.kind] ?? Typed} ...${props} />
  `;
}

function Typed({ node, list, placeholder, ...frame }) {
  const { shape, value } = node;
  const codec = CODECS[shape.kind];
  // Keep text such as "1e-" or "0.10" as typed, for as long as the value still comes from it.
  const [draft, setDraft] = useState();
  const show = (value) => (value == null ? "" : codec.show(value));
  const text = draft && draft.value === value ? draft.text : show(value);
  function type({ target: { value: text } }) {
    const value = text === "" ? undefined : codec.read(text, shape);
    setDraft({ text, value });
    set(node, value);
  }
  const hasDefault = shape.default != null && typeof shape.default !== "object";
  const problem = codec.check?.(text);
  const attributes = {
    ref: useProblem(problem),
    value: text,
    onInput: type,
    placeholder: placeholder ?? (hasDefault ? show(shape.default) : codec.hint),
    spellcheck: false,
    autocapitalize: "off",
    autocomplete: "off",
  };
  return html`
    <${Frame} node=${node} isWide=${shape.isLong} problem=${problem} ...${frame}>
      ${(ties) =>
        shape.isLong || codec.isLong
          ? html`
              <textarea rows="1" ...${attributes} ...${ties} />
            `
          : html`
              <input list=${list} ...${attributes} ...${ties} />
            `}
    <//>
  `;
}

/** @param {{options: [value: unknown, text: string][]}} props */
export function Menu({ node, options, value, onChange, ...frame }) {
  const isKnown = options.some(([option]) => option === value);
  const all = isKnown ? options : [...options, [value, JSON.stringify(value) ?? ""]];
  return html`
    <${Frame} node=${node} ...${frame}>
      ${(ties) => html`
        <select
          ...${ties}
          value=${all.findIndex(([option]) => option === value)}
          onChange=${({ target }) => onChange(all[target.value][0])}
        >
          ${all.map(
            ([, text], index) => html`
              <option value=${index}>${text}</option>
            `,
          )}
        </select>
      `}
    <//>
  `;
}

function Choice({ node, ...frame }) {
  const { shape } = node;
  const unset = shape.default == null ? "Default" : `Default (${optionName(shape.default)})`;
  const options = [[undefined, unset], ...shape.options.map((each) => [each, optionName(each)])];
  return html`
    <${Menu}
      node=${node}
      options=${options}
      value=${node.value ?? undefined}
      onChange=${(value) => set(node, value)}
      ...${frame}
    />
  `;
}

function Choices({ node }) {
  const chosen = Array.isArray(node.value) ? node.value : [];
  function toggle(option, isOn) {
    const next = node.shape.options.filter((each) =>
      each === option ? isOn : chosen.includes(each),
    );
    set(node, next.length ? next : undefined);
  }
  return html`
    <${Frame} node=${node} isGroup>
      <div class="row">
        ${node.shape.options.map(
          (option) => html`
            <${Toggle}
              checked=${chosen.includes(option)}
              onChange=${(isOn) => toggle(option, isOn)}
            >
              ${option}
            <//>
          `,
        )}
      </div>
    <//>
  `;
}

function Section({ node }) {
  const isOn = !node.shape.nullable || node.value != null;
  return html`
    <${Frame} node=${node} isGroup>
      ${
        node.shape.nullable &&
        html`
          <${Toggle}
            checked=${isOn}
            onChange=${(isOn) => switchKind(node, !isOn, isOn, isOn ? {} : undefined)}
          >
            Set ${labelOf(node).toLowerCase()}
          <//>
        `
      }
      ${
        isOn &&
        html`
          <div class="nested"><${Fields} nodes=${children(node)} /></div>
        `
      }
    <//>
  `;
}

export function TagMenu({ node, ...frame }) {
  const { shape } = node;
  const tags = [...shape.members.keys()].map((tag) => [tag, algorithmName(tag)]);
  const options = shape.nullable ? [[undefined, "Default"], [null, "None"], ...tags] : tags;
  return html`
    <${Menu}
      node=${node}
      options=${options}
      value=${node.value === null ? null : tagOf(node)}
      onChange=${(tag) => retag(node, tag)}
      help=${shape.members.get(tagOf(node))?.about ?? shape.description}
      ...${frame}
    />
  `;
}

/** The member's required fields and its graders are shown, and the rest folded. */
export function MemberFields({ node }) {
  const fields = memberFields(node);
  const isShown = (field) => field.isRequired || field.shape.kind === "list";
  const optional = fields.filter((field) => !isShown(field));
  return html`
    <${Fields} nodes=${fields.filter(isShown)} />
    ${
      optional.length > 0 &&
      html`
        <${Fold} title="Settings of ${algorithmName(tagOf(node))}" nodes=${optional} />
      `
    }
  `;
}

function Tagged({ node, ...frame }) {
  return html`
    <div class="stack tight whole">
      <${TagMenu} node=${node} ...${frame} />
      <${MemberFields} node=${node} />
    </div>
  `;
}

function List({ node }) {
  const items = Array.isArray(node.value) ? node.value : [];
  const { tag, members } = node.shape.item;
  const noun = labelOf(node).toLowerCase().replace(/s$/, "");
  const add = () => set(node, [...items, { [tag]: [...members.keys()][0] }]);
  function drop(index) {
    forgetSetAside(); // the items after it get other paths
    set(node, items.length > 1 ? items.toSpliced(index, 1) : undefined);
  }
  return html`
    <${Frame} node=${node} isGroup>
      ${items.map(
        (_, index) => html`
          <div class="nested item">
            <${Tagged} node=${item(node, index)} label="${words(noun)} ${index + 1}" />
            <${IconAction}
              icon="close"
              label="Remove ${noun} ${index + 1}"
              run=${() => drop(index)}
            />
          </div>
        `,
      )}
      <div>
        <button type="button" onClick=${add}>
          <${Icon} name="plus" />
          Add a ${noun}
        </button>
      </div>
    <//>
  `;
}

/** A collapsible group. It starts open if any of its fields is set, and lists those when closed. */
export function Fold({
  title,
  nodes,
  onOpen,
  children = html`
    <${Fields} nodes=${nodes} />
  `,
}) {
  const changed = nodes.filter((node) => node.value !== undefined);
  const element = useRef(null);
  useLayoutEffect(() => void (element.current.open = changed.length > 0), []);
  return html`
    <details class="fold" ref=${element} onToggle=${({ target }) => target.open && onOpen?.()}>
      <summary>
        ${title}${changed.map(
          (node) => html`
            <span class="badge live">${labelOf(node)}</span>
          `,
        )}
      </summary>
      <div class="stack">${children}</div>
    </details>
  `;
}
