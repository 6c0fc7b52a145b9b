// Small pictures: a plan's thumbnails, and the images that are attached to a chat message.
import { html, useEffect, useRef, useState } from "../lib/ui.js";

const IMAGE_TYPES = "image/png,image/jpeg,image/webp,image/gif,image/bmp,image/avif";
const LONGEST_SIDE = 256;

async function draw(canvas, url) {
  const bytes = Uint8Array.from(atob(url.slice(url.indexOf(",") + 1)), (c) => c.charCodeAt(0));
  const image = await createImageBitmap(new Blob([bytes]));
  const scale = Math.min(LONGEST_SIDE / Math.max(image.width, image.height), 1);
  canvas.width = Math.ceil(image.width * scale);
  canvas.height = Math.ceil(image.height * scale);
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  image.close();
}

/** Shows a data URL. It is drawn on a canvas, as the page's policy forbids loading such URLs. */
export function Thumbnail({ url, label }) {
  const canvas = useRef(null);
  const [unreadable, setUnreadable] = useState(null); // such as a TIFF, in most browsers
  useEffect(() => void draw(canvas.current, url).catch(() => setUnreadable(url)), [url]);
  return unreadable === url
    ? html`
        <span class="badge">${label}</span>
      `
    : html`
        <canvas ref=${canvas} class="thumbnail" role="img" aria-label=${label} title=${label} />
      `;
}

function attachmentOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ label: file.name, url: reader.result });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

/** The images that wait to be sent with the next message. */
export function useAttachments() {
  const [images, setImages] = useState([]);
  const [error, setError] = useState(null);
  async function add(files) {
    const other = files.find((file) => !file.type.startsWith("image/"));
    try {
      if (other) throw new Error(`${other.name} is not an image. Only images can be attached.`);
      const added = await Promise.all(files.map(attachmentOf));
      setImages((before) => [...before, ...added]);
      setError(null);
    } catch (problem) {
      setError(problem);
    }
  }
  const remove = (image) => setImages((before) => before.filter((each) => each !== image));
  function clear() {
    setImages([]);
    setError(null);
  }
  return { images, error, add, remove, clear };
}

export function AttachButton({ onFiles }) {
  const input = useRef(null);
  function choose({ target }) {
    onFiles([...target.files]);
    target.value = ""; // so that the same file can be chosen again
  }
  return html`
    <button type="button" onClick=${() => input.current.click()}>Attach image</button>
    <input ref=${input} type="file" accept=${IMAGE_TYPES} multiple hidden onChange=${choose} />
  `;
}

export function Attachments({ images, onRemove }) {
  if (!images.length) return null;
  return html`
    <div class="row tight attachments">
      ${images.map(
        (image) => html`
          <${Thumbnail} ...${image} />
          ${
            onRemove &&
            html`
              <button type="button" aria-label="Remove ${image.label}" onClick=${() => onRemove(image)}>
                Remove
              </button>
            `
          }
        `,
      )}
    </div>
  `;
}
