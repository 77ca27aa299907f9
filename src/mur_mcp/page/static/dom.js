// Describes elements, and brings the document into line. Strings become text nodes and never markup.

/**
 * @typedef {Record<string, unknown>} Props
 *   Attributes; `on…` handlers; `style` as an object; `key` among siblings; `drawn(element)` after each draw.
 * @typedef {{tag: string, props: Props, children: Child[]}} Described
 * @typedef {Described | string | number | false | null | undefined | Child[]} Child
 */

/** @type {WeakMap<Node, Described>} */
const drawnAs = new WeakMap();
/** @type {WeakMap<Node, string>} */
const keys = new WeakMap();

/**
 * @param {string} selector A tag and its classes, as in "a.row.wide".
 * @param {Props} props
 * @param {Child[]} children
 * @returns {Described}
 */
export function h(selector, props, ...children) {
  const [tag, ...classes] = selector.split(".");
  return { tag, props: { ...props, class: [...classes, props.class].filter(Boolean).join(" ") || null }, children };
}

/**
 * Elements that stay keep their focus, selection, scroll position and typed text.
 * @param {HTMLElement} parent
 * @param {Child[]} children
 */
export function render(parent, children) {
  /** @type {(() => void)[]} */
  const afterwards = [];
  fill(parent, children, afterwards);
  for (const call of afterwards) call();
}

/**
 * @param {Child[]} children
 * @param {string} place
 * @returns {Generator<[string, Described | string]>}
 */
function* keyed(children, place) {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) yield* keyed(child, `${place}${index}.`);
    else if (typeof child === "string" || typeof child === "number") yield [place + index, String(child)];
    else if (child) yield [`${place}${child.tag}:${child.props.key ?? `#${index}`}`, child];
  }
}

/**
 * @param {HTMLElement} parent
 * @param {Child[]} children
 * @param {(() => void)[]} afterwards
 */
function fill(parent, children, afterwards) {
  const wanted = new Map(keyed(children, ""));
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    if (wanted.has(keys.get(node) ?? "")) kept.set(keys.get(node), node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    const node = kept.get(key) ?? (typeof child === "string" ? new Text() : document.createElement(child.tag));
    keys.set(node, key);
    if (typeof child !== "string") update(node, child, afterwards);
    else if (node.data !== child) node.data = child;
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * @param {HTMLElement} element
 * @param {Described} described
 * @param {(() => void)[]} afterwards
 */
function update(element, described, afterwards) {
  const before = drawnAs.get(element);
  if (before === described) return;
  drawnAs.set(element, described);
  const { props } = described;
  for (const name of Object.keys({ ...before?.props, ...props })) {
    if (props[name] !== before?.props[name]) set(element, name, props[name]);
  }
  fill(element, described.children, afterwards);
  const { drawn } = props;
  if (typeof drawn === "function") afterwards.push(() => drawn(element));
}

/**
 * @param {HTMLElement} element
 * @param {string} name
 * @param {unknown} value
 */
function set(element, name, value) {
  if (name === "key" || name === "drawn") return;
  if (name === "style") Object.assign(element.style, value);
  else if (name.startsWith("on") || name === "value" || name === "checked") Reflect.set(element, name, value);
  else if (value === false || value == null) element.removeAttribute(name);
  else element.setAttribute(name, value === true ? "" : String(value));
}
