import { createStore } from "./store.js";
import { createContext, useContext } from "./ui.js";

/** The key is stored per path, because one proxy may serve several services under prefixes. */
export const storageName = (name) => `tunery.${name}:${location.pathname}`;

const KEY = storageName("key");
const storedKey = () => sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY);

export const session = createStore({ key: storedKey() });

export function signIn(key, { remember }) {
  (remember ? localStorage : sessionStorage).setItem(KEY, key);
  session.set({ key });
}

/** @param {string} [reason] Why, if the user did not ask for it. */
export function signOut(reason) {
  localStorage.removeItem(KEY);
  sessionStorage.removeItem(KEY);
  sessionStorage.removeItem(storageName("draft"));
  session.set({ key: null, reason });
}

// Another tab signed in or out.
addEventListener("storage", ({ key }) => key === KEY && session.set({ key: storedKey() }));

export const Me = createContext(undefined);
export const useMe = () => useContext(Me);
export const mayChange = (me, owned) => me.is_admin || me.name === owned.owner;
