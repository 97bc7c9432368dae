// Keys, clicks and pointing; and keeping the page in step with `view`.

const KEYS = {
  n: "next", p: "previous", g: "browse", "?": "help", b: "draw", l: "link", r: "reverse", a: "accept",
  escape: "clear",
};
const DELETE_KEYS = ["delete", "backspace"];
const REPEATABLE = ["undo", "redo", "next", "previous", "turn"]; // each of several quick clicks counts
const FIELDS = { e: "#editor input", f: "#wanted" };
const ARROWS = { arrowleft: [-1, 0], arrowup: [0, -1], arrowright: [1, 0], arrowdown: [0, 1] };

addEventListener("keydown", (event) => {
  const key = event.key?.toLowerCase(), { target } = event; // choosing from a list has no key
  if (!key || event.altKey || event.isComposing || document.querySelector("dialog[open]")) return;
  const typing = target.matches("input"), changed = typing && target.value !== target.defaultValue;
  const onSelection = target === stage || target.matches("[data-selected]");
  if (event.ctrlKey || event.metaKey) {
    if (changed || !["z", "y"].includes(key)) return;
    act(key === "z" && !event.shiftKey ? "undo" : "redo");
  } else if (typing) {
    if (key !== "escape") return;
    target.value = target.defaultValue;
    stage.focus();
  } else if (Object.hasOwn(KEYS, key)) act(KEYS[key]);
  else if (Object.hasOwn(FIELDS, key)) focusOn(FIELDS[key]);
  else if (onSelection && DELETE_KEYS.includes(key)) act("remove");
  else if (onSelection && Object.hasOwn(ARROWS, key) && view.boxes.length === 1) nudge(ARROWS[key], event.shiftKey);
  else if (key === "enter" && view.mode === "draw" && target === stage) drawBox([0.4, 0.4, 0.6, 0.6].map((share, side) => share * extent()[side % 2]));
  else return;
  event.preventDefault();
  render();
});

let lastClicked = null; // the action's name

addEventListener("click", (event) => {
  const control = event.target.closest("[data-act]"), name = control?.dataset.act;
  // The first click of a double click may have put another control under the pointer.
  if (event.detail > 1 && !(name === lastClicked && REPEATABLE.includes(name))) return event.preventDefault();
  lastClicked = name;
  if (control && !control.matches("button")) stage.focus({ preventScroll: true }); // it cannot take the focus itself
  if (control && control.ariaDisabled !== "true") act(name, control.dataset, event);
  else if (event.target.matches("#board, .diagram, .boxes, #stage img") && view.mode !== "draw") act("clear");
});

function submit(form) {
  const input = form.elements[0], { submit: name } = form.dataset, word = tidy(input.value);
  if (name !== "find") input.value = input.defaultValue; // and then what the graph has
  act(name, { ...input.dataset, word });
}

addEventListener("submit", (event) => {
  event.preventDefault();
  submit(event.target);
  if (!["describe", "find"].includes(event.target.dataset.submit)) stage.focus();
});

/** Whether a field of the editor has text that is not in the graph yet. */
const hasTyping = (form) => Boolean(form) && form.elements[0].value !== form.elements[0].defaultValue;
const isTyping = () => [...document.querySelectorAll("#editor form")].some(hasTyping);

addEventListener("focusout", ({ target, relatedTarget }) => {
  const form = target.closest("#editor form");
  const next = document.activeElement === target ? target : relatedTarget; // it stays when the window is left
  if (!hasTyping(form) || form.contains(next) || patching) return;
  const input = form.elements[0], suggestion = clicking && next?.dataset.act === form.dataset.submit && next.dataset.word;
  if (suggestion && suggestion.startsWith(tidy(input.value))) input.value = input.defaultValue; // the click completes the word
  else submit(form);
});

// Nothing is redrawn while the mouse button is down, so that a click lands on what it was aimed at.
let clicking = false;
addEventListener("mousedown", (event) => {
  clicking = event.button === 0 && !event.target.closest("dialog");
  if (event.detail > 1 && lastClicked && !event.target.matches("input")) event.preventDefault(); // the focus stays where the first click put it
});

function release() {
  if (clicking) setTimeout(render); // after the click, if one follows
  clicking = false;
}
for (const type of ["mouseup", "dragend", "contextmenu", "blur"]) addEventListener(type, release);
addEventListener("mousemove", ({ buttons }) => buttons || release());

for (const id of ["filter", "state"]) byId(id).addEventListener("input", () => act("turn", { start: 0 }));
byId("filter").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.isComposing) act("openFirst");
});
addEventListener("beforeunload", (event) => {
  if (isTyping() || [...sheets.values()].some(isPending)) event.preventDefault();
});

let pointed = null; // the element under the pointer, or with the keyboard's focus
for (const type of ["pointerover", "focusin"])
  addEventListener(type, ({ target }) => {
    if (type === "focusin" && !target.matches(":focus-visible")) return;
    pointed = target.closest("[data-box], [data-relation], [data-place]");
    lightUp();
  });

/** Mark all that shows the same box or relation as the element pointed at. */
function lightUp() {
  const { box, relation, place } = (view.sheet && pointed?.isConnected && pointed.dataset) || {};
  const ends = relation && relationOf(+relation), keys = ends ? [ends.subject, ends.object] : box?.split(" ") ?? [];
  const same = [
    ...keys.map((key) => `[data-box~="${key}"]`),
    ...(relation ? [`[data-relation="${relation}"]`] : []),
    ...(place ? [`[data-place="${place}"]`] : []),
  ].join();
  for (const element of document.querySelectorAll("[data-box], [data-relation], [data-place]"))
    element.toggleAttribute("data-lit", Boolean(same) && element.matches(same));
  document.body.classList.toggle("pointing", Boolean(same));
}

/** Make `parent` hold these children, keeping the elements that it has: and so the focus, and typing. */
function patch(parent, children) {
  const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? node.dataset?.act ?? ""}`;
  const spare = [...parent.childNodes];
  const nodes = [...fill(new DocumentFragment(), {}, children).childNodes].map((fresh) => {
    const found = spare.findIndex((node) => identity(node) === identity(fresh));
    if (found < 0) return fresh;
    const [node] = spare.splice(found, 1);
    if (node instanceof Text) return node.data === fresh.data ? node : fresh;
    if (node.defaultValue !== fresh.defaultValue && node.value === node.defaultValue) node.value = fresh.defaultValue;
    for (const { name } of [...node.attributes]) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    patch(node, [...fresh.childNodes]);
    return node;
  });
  for (const node of [...parent.childNodes]) if (!nodes.includes(node)) node.remove();
  nodes.forEach((node, place) => parent.childNodes[place] === node || parent.insertBefore(node, parent.childNodes[place] ?? null));
}

const PARTS = {
  bar, caption: captionPanel, tools: photoTools, found: underPhoto, "graph-tools": graphTools,
  editor, lists, stage: photoFrame, board: graphPicture,
};
let patching = false;

function render() {
  if (drag?.sheet !== view.sheet) drag = null;
  remember();
  if (clicking) return;
  const focused = document.activeElement, panel = focused.closest("[tabindex]");
  patching = true;
  patch(byId("notices"), notices());
  if (view.place) {
    for (const answer of Object.values(answers)) answer.refresh();
    for (const [id, part] of Object.entries(PARTS)) patch(byId(id), part());
  }
  patching = false;
  if (!focused.isConnected) (panel ?? stage).focus({ preventScroll: true });
  revealSelection();
  lightUp();
}

let revealed = null;

/** Scroll the lists, and not the page, to a newly selected item; and the editor to its start. */
function revealSelection() {
  const panel = byId("lists"), item = panel.querySelector("[data-selected]");
  if (item === revealed) return;
  revealed = item;
  byId("editor").scrollTop = 0;
  if (!item) return;
  const own = item.getBoundingClientRect(), room = panel.getBoundingClientRect();
  panel.scrollTop += Math.min(own.top - room.top, Math.max(0, Math.ceil(own.bottom - room.bottom)));
}

offerWords(data.words);
new ResizeObserver(() => requestAnimationFrame(render)).observe(stage);
setInterval(poll, POLL);
for (const type of ["focus", "visibilitychange"]) addEventListener(type, poll);
recall();
openPhoto(() => new URLSearchParams(location.hash.slice(1)).get("photo") ?? "");
