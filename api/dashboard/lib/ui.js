// Preact sets text as text, so whatever goes into an html`` template is escaped by construction.
// As in JSX, white space with a line break in it is dropped beside a tag or a ${value}.
import htm from "../vendor/htm.js";
import { useLayoutEffect, useMemo, useRef } from "../vendor/preact-hooks.js";
import { h } from "../vendor/preact.js";

export const html = htm.bind(h);
export { createContext, render } from "../vendor/preact.js";
export * from "../vendor/preact-hooks.js";

/** A ref that writes a new value into its input. Unlike `value`, a redraw keeps what was typed. */
export function useShown(value) {
  return useMemo(
    () => (input) => {
      if (input) input.value = value ?? "";
    },
    [value],
  );
}

/** A ref for an input, whose form is not sent while there is a `problem`. */
export function useProblem(problem) {
  const input = useRef(null);
  useLayoutEffect(() => input.current.setCustomValidity(problem ?? ""), [problem]);
  return input;
}
