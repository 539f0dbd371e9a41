// Numbers as words, and words as elements. All that comes from the daemon goes in as text, never as markup.

const find = (selector, within = document) => within.querySelector(selector);

function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.filter(Boolean));
  return made;
}

// What has not changed is left alone, so that a refresh takes away neither the focus nor a selection.
function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

const drawnFrom = new WeakMap();

function redraw(target, facts, children) {
  const json = JSON.stringify(facts);
  if (drawnFrom.get(target) !== json) target.replaceChildren(...children().filter(Boolean));
  drawnFrom.set(target, json);
}

// Keeps one child for each key, in their order, and moves as few as it can.
function arrange(parent, children, keys, make) {
  const wanted = new Set(keys);
  for (const [key, child] of children) {
    if (!wanted.has(key)) {
      child.remove();
      children.delete(key);
    }
  }
  const ours = new Set(children.values());
  let next = [...parent.children].find((child) => ours.has(child)) ?? null;
  for (const key of keys) {
    if (!children.has(key)) children.set(key, make(key));
    if (children.get(key) === next) next = next.nextElementSibling;
    else parent.insertBefore(children.get(key), next);
  }
}

const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });

function size(bytes) {
  const units = ["bytes", "kB", "MB", "GB", "TB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${number(bytes / 1000 ** power)} ${units[power]}`;
}

function duration(seconds) {
  if (seconds < 120) return `${number(seconds)} s`;
  if (seconds < 7200) return `${number(seconds / 60)} min`;
  return seconds < 172800 ? `${number(seconds / 3600)} h` : `${number(seconds / 86400)} days`;
}

const sentence = (text) => (/^walferry\b/.test(text) ? text : text.replace(/^[a-z]+(?=[ ,:]|$)/, capital));
const fullSentence = (text) => sentence(text).replace(/\.?$/, ".");
const capital = (word) => word[0].toUpperCase() + word.slice(1);

function command({ line: text, is_lossy: isLossy }) {
  const code = element("code", {}, text);
  const button = element("button", { type: "button", "aria-label": `Copy ${text}` }, "Copy");
  button.addEventListener("click", () => {
    // The newer clipboard API is missing on plain HTTP, which is what the daemon serves.
    getSelection().selectAllChildren(code);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
  return element("span", { class: "command" }, code, isLossy && element("span", { class: "lossy" }, "Lossy"), button);
}

// Each part is text or a command. A command stays in its sentence, which says what it gives up.
function fixParts(parts) {
  return parts.map((part, at) => {
    if (typeof part !== "string") return command(part);
    return at === 0 ? sentence(part) : part;
  });
}
