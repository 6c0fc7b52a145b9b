import { Toggle } from "../components/buttons.js";
import { Notice, Problem, Prose } from "../components/feedback.js";
import { Brand } from "../components/shell.js";
import { get } from "../lib/api.js";
import { signIn } from "../lib/session.js";
import { html, useEffect, useRef, useState } from "../lib/ui.js";

const WHERE = "Ask an admin for a key. The first one is in `admin.key`, in `TUNERY_HOME`.";

export function SignInPage({ reason }) {
  const [{ isBusy, error }, setState] = useState({});
  const [remember, setRemember] = useState(true);
  const field = useRef(null);
  useEffect(() => {
    document.title = "Sign in · Tunery";
    field.current.focus();
  }, []);

  async function submit(event) {
    event.preventDefault();
    const key = field.current.value.trim();
    setState({ isBusy: true });
    try {
      // fetch would reject such a header with the same error as for a service that is down.
      if (!/^[ -~]+$/.test(key)) throw new Error("The key is not valid. Copy it again.");
      await get("users/me", { key });
      signIn(key, { remember });
    } catch (error) {
      setState({ error });
    }
  }

  return html`
    <main class="sign-in">
      <form class="card stack" onSubmit=${submit}>
        <${Brand} />
        <h1>Sign in</h1>
        ${
          reason &&
          !error &&
          html`
            <${Notice} tone="warn">${reason}<//>
          `
        }
        <label class="field">
          <span>API key</span>
          <input
            ref=${field}
            type="password"
            required
            autocomplete="current-password"
            placeholder="tk-…"
          />
        </label>
        <${Toggle} checked=${remember} onChange=${setRemember}>Stay signed in on this browser<//>
        ${
          error &&
          html`
            <${Problem} error=${error} />
          `
        }
        <button class="primary" aria-busy=${isBusy}>Sign in</button>
        <small>
          <${Prose} text=${WHERE} />
        </small>
      </form>
    </main>
  `;
}
