// Reads the job spec's JSON Schema into the few shapes that the form can draw.

/**
 * @typedef {object} Shape
 * @property {"section" | "tagged" | "choice" | "choices" | "list"
 *   | "lines" | "labels" | "number" | "text" | "json"} kind
 * @property {boolean} nullable
 * @property {string} [description]
 * @property {unknown} [default]
 * @property {Record<string, Shape>} [fields] Of a section.
 * @property {string[]} [required] Of a section.
 * @property {string} [tag] The field that tells a tagged union's members apart.
 * @property {Map<string, Shape>} [members] Those members, by their tags.
 * @property {unknown[]} [options] Of a choice; for lines, words that stand for a whole list.
 * @property {Shape} [item] Of a list, or of a field that also takes a list.
 */

/** @returns {Promise<{shape: Shape, exampleModel: string}>} */
export async function loadSchema(signal) {
  const response = await fetch("openapi.json", { signal, cache: "no-cache" });
  if (!response.ok) throw new Error(`The API's schema did not load (${response.status}).`);
  const { components, paths } = await response.json();
  const [example] = Object.values(
    paths["/v1/jobs"].post.requestBody.content["application/json"].examples,
  );
  return {
    shape: shapeOf(components.schemas.JobSpec, components.schemas),
    exampleModel: example.value.model,
  };
}

function alternatives(schema, named) {
  if (schema.$ref) return alternatives(named[schema.$ref.split("/").at(-1)], named);
  const union = schema.anyOf ?? schema.oneOf;
  return union ? union.flatMap((each) => alternatives(each, named)) : [schema];
}

const constants = (schema) =>
  schema.enum ??
  ("const" in schema ? [schema.const] : schema.type === "boolean" ? [true, false] : []);

function shapeOf(schema, named) {
  const all = alternatives(schema, named);
  const kinds = all.filter(({ type }) => type !== "null");
  const about = { description: schema.description, default: schema.default };
  return { ...about, nullable: kinds.length < all.length, ...kindOf(kinds, named) };
}

function kindOf(kinds, named) {
  const sections = kinds.filter((kind) => kind.properties);
  const array = kinds.find(({ type }) => type === "array");
  if (sections.length) {
    const item = array && { item: shapeOf(array.items, named) };
    return { ...unionOf(sections, named), ...item };
  }
  const options = kinds.flatMap(constants);
  const open = kinds.filter((kind) => !constants(kind).length);
  if (!open.length) return { kind: "choice", options };
  const [{ type, items, additionalProperties, maxLength }] = open;
  if (type === "array") return listOf(shapeOf(items, named), options);
  if (type === "object")
    return { kind: additionalProperties?.type === "string" ? "labels" : "json" };
  if (open.some(({ type }) => type === "integer" || type === "number")) return { kind: "number" };
  return type === "string" ? { kind: "text", isLong: maxLength >= 10_000 } : { kind: "json" };
}

function listOf(item, options) {
  if (item.kind === "choice") return { kind: "choices", options: item.options };
  if (item.kind === "text") return { kind: "lines", options };
  return item.kind === "tagged" ? { kind: "list", item } : { kind: "json" };
}

function sectionOf({ properties, required = [], description }, named) {
  const fields = Object.entries(properties).map(([name, schema]) => [name, shapeOf(schema, named)]);
  return { kind: "section", fields: Object.fromEntries(fields), required, about: description };
}

function unionOf(sections, named) {
  const variants = sections.map((section) => sectionOf(section, named));
  if (variants.length === 1) return variants[0];
  const tagsOf = (variant, name) => variant.fields[name]?.options ?? [];
  const tag = variants[0].required.find((name) =>
    variants.every((each) => tagsOf(each, name).length),
  );
  if (!tag) return { kind: "json", variants };
  const members = variants.flatMap((each) => tagsOf(each, tag).map((value) => [value, each]));
  return { kind: "tagged", tag, members: new Map(members) };
}
