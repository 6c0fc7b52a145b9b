// A node is one place in the spec: its path, its shape, its value, and the way to change it.
// The spec holds only what the user has set, since a field that is left out may be inherited.
import { isObject } from "../../lib/json.js";

/**
 * @typedef {object} Node
 * @property {(string | number)[]} path
 * @property {import("./schema.js").Shape} shape
 * @property {any} value Undefined while it is left out.
 * @property {(change: (value: any) => any) => void} update
 */

export const set = (node, value) => node.update(() => value);

/**
 * Returns a section with one field changed. An empty section is left out, unless it is nullable:
 * there null means off, and an empty section means on with its defaults.
 */
function withField(shape, section, name, value) {
  const next = { ...(isObject(section) && section), [name]: value };
  if (value === undefined) delete next[name];
  return Object.keys(next).length || shape.nullable ? next : undefined;
}

/** @returns {Node} */
export function child(node, name) {
  return {
    path: [...node.path, name],
    shape: node.shape.fields[name],
    value: node.value?.[name],
    isRequired: node.shape.required.includes(name),
    update: (change) =>
      node.update((section) => withField(node.shape, section, name, change(section?.[name]))),
  };
}

export const children = (node, except = []) =>
  Object.keys(node.shape.fields)
    .filter((name) => !except.includes(name))
    .map((name) => child(node, name));

export function item(node, index) {
  return {
    path: [...node.path, index],
    shape: node.shape.item,
    value: node.value[index],
    isRequired: true,
    update: (change) => node.update((list) => list.with(index, change(list[index]))),
  };
}

export function tagOf({ shape, value }) {
  return typeof value === "string" ? value : (value ?? shape.default)?.[shape.tag];
}

/** The fields of a union's chosen member. A bare tag is short for an object with that tag. */
export function memberFields(node) {
  const tag = tagOf(node);
  const shape = node.shape.members.get(tag);
  if (!shape) return [];
  const spelt = (value) => (isObject(value) ? value : { [node.shape.tag]: tag });
  const update = (change) => node.update((value) => change(spelt(value)));
  return children({ path: node.path, shape, value: spelt(node.value), update }, [node.shape.tag]);
}

// The values that switching has removed from the spec, by path, so that switching back restores
// them.
const setAside = new Map();
export const forgetSetAside = () => setAside.clear();

/** Replaces a value with another kind of value, or with the one of that kind that was there before. */
export function switchKind(node, from, to, fresh) {
  setAside.set(`${node.path} ${from}`, node.value);
  set(node, setAside.get(`${node.path} ${to}`) ?? fresh);
}

/** Switches a union to another member, or to none. It keeps shared and set-aside settings. */
export function retag(node, tag) {
  const key = node.path.join();
  const given = { ...setAside.get(key), ...(isObject(node.value) && node.value) };
  const fields = node.shape.members.get(tag)?.fields ?? {};
  const { kept = [], dropped = [] } = Object.groupBy(Object.entries(given), ([name]) =>
    name in fields ? "kept" : "dropped",
  );
  setAside.set(key, Object.fromEntries(dropped));
  set(node, tag == null ? tag : { ...Object.fromEntries(kept), [node.shape.tag]: tag });
}
