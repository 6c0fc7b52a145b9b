// The dialog that starts a job which exports another job or a checkpoint.
import { openDialog } from "../../components/dialog.js";
import { post } from "../../lib/api.js";
import { go } from "../../lib/router.js";
import { html } from "../../lib/ui.js";
import { loadSchema } from "../new-job/schema.js";

const MERGED = "merged";

/** `model` is the id of a job or a checkpoint. `formats` are those offered, the default first. */
export async function askToExport({ model, title, name, formats }) {
  const { shape } = await loadSchema();
  const choices = {
    merged: [[MERGED, "A whole model, for transformers and vLLM"]],
    gguf: shape.fields.gguf_quantization.options.map((type) => [type, `GGUF, ${type}`]),
  };
  async function submit({ name, format }) {
    const asked = format === MERGED ? {} : { exports: ["gguf"], gguf_quantization: format };
    const made = await post("jobs", { model, algorithm: "merge", ...asked, ...(name && { name }) });
    go(`jobs/${made.id}`, { tab: "downloads" });
  }
  const body = html`
    <p>A new job writes the export, and checks it against the trained model.</p>
    <label class="field">
      <span>Format</span>
      <select name="format">
        ${formats
          .flatMap((format) => choices[format])
          .map(
            ([value, label]) => html`
              <option value=${value}>${label}</option>
            `,
          )}
      </select>
    </label>
    <small>GGUF is for Ollama and llama.cpp. A smaller type keeps less of the fine-tune.</small>
    <label class="field">
      <span>That job's name</span>
      <input name="name" maxlength="200" defaultValue=${name.slice(0, 200)} />
    </label>
  `;
  openDialog({ title, body, action: "Start the export", submit });
}
