// Small helpers for the page's elements.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (name) => byId(`${name}-template`).content.firstElementChild.cloneNode(true);

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function span(className, textContent) {
  return Object.assign(document.createElement("span"), { className, textContent });
}

/** Writing the same text again would drop the reader's selection. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Children that stay are not moved, so they keep their focus and how far they are scrolled. */
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.childNodes]) {
    if (!wanted.has(child)) child.remove();
  }
  children.forEach((child, index) => {
    if (parent.childNodes[index] !== child) parent.insertBefore(child, parent.childNodes[index] ?? null);
  });
}

/** For screen readers. */
export function announce(text) {
  byId("announcement").textContent = text;
}

const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

/** Not on a touch screen, where a keyboard would cover the answer. */
export function focusMessageBox() {
  if (!isTouchScreen()) byId("prompt").focus();
}

/** Enter submits the form, but not on a touch screen, where there is no Shift+Enter to add a line. */
export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouchScreen()) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

export async function copy(text, button) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // A page that comes from another machine over plain HTTP has only the older way.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill, { once: true });
    document.execCommand("copy");
  }
  const icon = button.querySelector("use");
  icon.setAttribute("href", "#i-done");
  setTimeout(() => icon.setAttribute("href", "#i-copy"), 1500);
  announce("Copied.");
}
