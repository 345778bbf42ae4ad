// Making elements. Children are nodes or plain text, so nothing in a token is ever read as markup.

const byId = (id) => document.getElementById(id);

function element(namespace, tag, attributes, children) {
  const node = document.createElementNS(`http://www.w3.org/${namespace}`, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const html = (tag, attributes, ...children) => element("1999/xhtml", tag, attributes, children);
const svg = (tag, attributes, ...children) => element("2000/svg", tag, attributes, children);

/** The names of `flags` that are true. */
const classes = (flags) => Object.keys(flags).filter((name) => flags[name]).join(" ");

function tableHead(names) {
  return html("thead", {}, html("tr", {}, ...names.map((name) => html("th", { scope: "col" }, name))));
}

function painted(node, colour) {
  node.style.backgroundColor = colour;
  return node;
}

/** Scrolls only `box`, where scrollIntoView would move the page too. */
function reveal(child, box) {
  const top = child.offsetTop - box.scrollTop;
  if (top < child.offsetHeight || top + child.offsetHeight > box.clientHeight) {
    box.scrollTop = child.offsetTop - box.clientHeight / 2;
  }
}
