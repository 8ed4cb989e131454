// Building and updating the page. Strings only ever become text nodes, so no name can become markup.

const SVG_TAGS = new Set(["svg", "rect", "g", "title", "line"]);
const byId = (id) => document.getElementById(id);

// h("p.quiet", { title: "…" }, "text", child, [more]); the attributes are optional.
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (value !== null && value !== undefined) element.setAttribute(name, value);
    }
  }
  element.append(...present(children));
  return element;
}

const present = (children) => [children].flat(Infinity).filter(Boolean);

// Changes only what differs, so that focus, a selection and a half-made click survive each refresh.
function patch(parent, wanted) {
  wanted.forEach((fresh, index) => {
    const old = parent.childNodes[index];
    if (!old) return parent.append(fresh);
    if (old.isEqualNode(fresh)) return;
    if (old.nodeName !== fresh.nodeName || old.nodeType === Node.TEXT_NODE) return old.replaceWith(fresh);
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
    patch(old, [...fresh.childNodes]);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const empty = (text) => h("p.empty", text);

// A heading that starts with ">" is of a number. On a phone each cell shows its own heading.
function table(headings, rows) {
  const kind = (index) => (headings[index].startsWith(">") ? ".number" : "");
  const label = (index) => headings[index].replace(">", "");
  const cell = (content, index) => h(`td${kind(index)}`, { "data-label": label(index) }, content);
  return h(
    "table",
    h("thead", h("tr", headings.map((_, index) => h(`th${kind(index)}`, { scope: "col" }, label(index))))),
    h("tbody", rows.map((row) => h("tr", row.map(cell)))),
  );
}
