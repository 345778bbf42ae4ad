// A text file that is picked or dropped goes into the message box, where it can be read and cut before it is sent.

import { byId } from "./dom.js";

const MOST_MEGABYTES = 1;

async function quoted(file) {
  if (file.size > MOST_MEGABYTES * 2 ** 20) throw new Error(`it is over ${MOST_MEGABYTES} MB`);
  const text = new TextDecoder().decode(await file.arrayBuffer());
  if (/[\0\ufffd]/.test(text)) throw new Error("it is not text in UTF-8");
  let fence = "```";
  while (text.includes(fence)) fence += fence;
  return `${file.name}:\n${fence}\n${text.trimEnd()}\n${fence}\n\n`;
}

async function attach(files) {
  const box = byId("prompt");
  const problems = [];
  for (const file of files) {
    try {
      const text = await quoted(file);
      box.value = box.value.trim() ? `${box.value.trimEnd()}\n\n${text}` : text;
    } catch (error) {
      problems.push(`${file.name} was not added: ${error.message}.`);
    }
  }
  byId("file-problem").textContent = problems.join(" ");
  byId("file-problem").hidden = !problems.length;
  box.focus();
  box.scrollTop = box.scrollHeight;
}

export function startAttachments() {
  const picker = byId("files");
  byId("attach").onclick = () => picker.click();
  picker.onchange = () => {
    attach([...picker.files]);
    picker.value = ""; // so that the same file can be picked again
  };
  addEventListener("dragover", (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
  addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach([...event.dataTransfer.files]);
  });
  byId("composer").addEventListener("submit", () => {
    byId("file-problem").hidden = true;
  });
}
