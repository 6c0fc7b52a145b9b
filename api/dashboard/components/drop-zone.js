import { bytes } from "../lib/format.js";
import { href } from "../lib/router.js";
import { useStore } from "../lib/store.js";
import { html, useEffect, useLayoutEffect, useProblem, useState } from "../lib/ui.js";
import { changeUpload, dismissUpload, isUnderway, startUpload, uploads } from "../lib/uploads.js";
import { IconAction } from "./buttons.js";
import { Notice, Problem } from "./feedback.js";
import { Icon } from "./icon.js";
import { Meter } from "./layout.js";

// A file that misses the zone would otherwise replace the page.
for (const type of ["dragover", "drop"]) {
  addEventListener(type, (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
}

export function DropZone({ onUploaded }) {
  const [{ id, refusal }, setState] = useState({});
  const [isOver, setOver] = useState(false);
  const own = useStore(uploads).find((each) => each.id === id);
  const isSending = own && isUnderway(own);
  const error = refusal ?? own?.error;
  // Block the form during an upload, or it would be sent with the previous file or with none.
  const input = useProblem(isSending ? `Wait until ${own.file.name} is uploaded, or stop it.` : "");
  useEffect(() => () => leave(id), [id]);
  useLayoutEffect(() => {
    if (!own?.stored) return;
    onUploaded(own.stored);
    dismissUpload(id);
  }, [own?.stored]);

  function send([file, ...others]) {
    if (others.length) setState({ id, refusal: new Error("Drop one file at a time.") });
    else if (file) setState({ id: startUpload(file) });
  }

  function drop(event) {
    setOver(false);
    send(event.dataTransfer.files);
  }

  function choose({ target }) {
    send(target.files);
    target.value = ""; // so that the same file can be chosen again
  }

  return html`
    <label
      class=${isOver ? "drop-zone over" : "drop-zone"}
      onDrop=${drop}
      onDragOver=${() => setOver(true)}
      onDragLeave=${() => setOver(false)}
    >
      <input ref=${input} type="file" class="unseen" onChange=${choose} />
      <${Icon} name="upload" />
      <strong>Drop a file here, or choose one</strong>
      <small>JSONL, JSON, CSV, TSV, Parquet, xlsx, text, or a zip of a table and its images</small>
    </label>
    ${
      isSending &&
      html`
        <${Progress} ...${own} />
      `
    }
    ${
      error &&
      html`
        <${Problem} error=${error} />
      `
    }
  `;
}

/** Hands an upload on to `LeftUploads`, unless its failure has been shown already. */
function leave(id) {
  if (uploads.get().find((each) => each.id === id)?.error) dismissUpload(id);
  else changeUpload(id, { isLeft: true });
}

function Progress({ id, file, share }) {
  return html`
    <div class="upload">
      <div class="row spread">
        <span>${file.name} · ${bytes(share * file.size)} of ${bytes(file.size)}</span>
        <button type="button" class="link" onClick=${() => dismissUpload(id)}>Stop</button>
      </div>
      <${Meter} share=${share} label="Upload" />
    </div>
  `;
}

/** The uploads whose drop zone is gone, and how each has ended. */
export function LeftUploads() {
  const left = useStore(uploads).filter(({ isLeft }) => isLeft);
  const ending = ({ id, file, stored, error }) => html`
    <${Notice} tone=${error ? "bad" : "good"}>
      <div class="lead">
        <span>${file.name} ${error ? `was not uploaded. ${error.message}` : "is uploaded."}</span>
        ${
          stored &&
          html`
            <a href=${href("new", { file: stored.id })} onClick=${() => dismissUpload(id)}>
              Train on it
            </a>
          `
        }
        <${IconAction} icon="close" label="Dismiss" run=${() => dismissUpload(id)} />
      </div>
    <//>
  `;
  if (!left.length) return null;
  return html`
    <div class="stack tight left-uploads" role="status">
      ${left.map((each) =>
        isUnderway(each)
          ? html`
              <${Progress} ...${each} />
            `
          : ending(each),
      )}
    </div>
  `;
}
