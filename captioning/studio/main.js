// Actions and keys; what is asked of the server; and keeping the page in step with `view`.

const byId = (id) => document.getElementById(id);

/** The graph and the selection, by numbers, as the server takes them. */
function scene() {
  const { graph } = view.sheet, number = (items) => (key) => items.findIndex((item) => item.key === key);
  const relations = view.relation === null ? [] : [view.relation].map(number(graph.relations));
  return { graph: asFile(graph), boxes: view.boxes.map(number(graph.boxes)), relations, whole: view.whole };
}

/**
 * Keeps an answer up to date, with one request at a time, so that no queue builds up behind fast edits.
 * `question()` is what the answer depends on, and `body(question, last)` what is sent.
 */
function asker(path, question, body = (asked) => asked) {
  let asked = null, last = {}, busy = false;
  const current = () => ({ ...(last.sheet === view.sheet && last), stale: busy || !view.sheet });
  async function refresh() {
    const { sheet } = view, now = sheet && !busy && question(), text = JSON.stringify(now);
    if (!now || (text === asked && last.sheet === sheet)) return;
    const context = { sheet, graph: sheet.graph, selection: selectionKey() };
    const request = ask("POST", path, { photo: sheet.photo }, body(now, current()));
    [asked, busy] = [text, true];
    last = { ...context, ...(await request.then((value) => ({ value }), ({ message }) => ({ error: message }))) };
    busy = false;
    render();
  }
  return { current, refresh };
}

const answers = {
  caption: asker("caption", () => ({ ...scene(), keys: view.sheet.graph.relations.map(({ key }) => key) })),
  // These wait for the caption, which shares the processor with them.
  suggestions: asker("suggestions", () => !answers.caption.current().stale && (view.boxes.length || view.relation !== null) && scene()),
  diagram: asker("diagram", diagramQuestion, ({ nodes, links }, last) => {
    const { boxes } = view.sheet.graph, before = linkedPlaces(last);
    const hint = ({ key, xyxy }) => before.get(key) ?? [0, 1].map((axis) => (xyxy[axis] + xyxy[axis + 2]) / 2 / extent()[axis]);
    const room = [board.clientWidth, board.clientHeight];
    return { nodes: nodes.map(([, name, note], n) => [name, note, hint(boxes[n])]), links, room, mend: before.size > 0 };
  }),
};

function diagramQuestion() {
  const { graph } = view.sheet, names = boxNames(graph), number = (key) => graph.boxes.findIndex((box) => box.key === key);
  const drawn = drawnRelations(graph);
  return {
    nodes: graph.boxes.map(({ key, attributes }) => [key, names.get(key), attributes.join(", ")]),
    links: drawn.map(({ subject, predicate, object }) => [number(subject), predicate, number(object)]),
    keys: drawn.map(({ key }) => key),
  };
}

/** Where the last diagram had the boxes that have arrows, from 0 to 1. The next one starts there. */
function linkedPlaces({ value, graph }) {
  if (!value) return new Map();
  const linked = drawnRelations(graph).flatMap(({ subject, object }) => [subject, object]);
  const nodes = graph.boxes.map(({ key }, n) => [key, value.nodes[n].place]).filter(([key]) => linked.includes(key));
  const size = [value.size[0], Math.max(...nodes.map(([, [, y, , height]]) => y + height / 2))];
  return new Map(nodes.map(([key, [x, y]]) => [key, [x / size[0], y / size[1]]]));
}

let visit = 0; // counts the photos opened, so that a late answer for an earlier one is dropped

async function openPhoto(photo) {
  const own = ++visit;
  try {
    const place = await ask("GET", "place", photo ? { photo } : {});
    if (own !== visit) return;
    Object.assign(view, { place, sheet: null, failure: null, found: null, notice: null });
    select();
    history.replaceState(null, "", `#${new URLSearchParams({ photo: place.photo })}`);
    document.title = `${place.photo} · Studio`;
    render();
    const sheet = await inTurn(() => own === visit && loadSheet(place.photo));
    if (own === visit) view.sheet = sheet;
    view.total ??= (await ask("GET", "photos")).total;
  } catch ({ message }) {
    if (photo && !view.place) return openPhoto().then(() => (view.notice = message)).then(render);
    if (own === visit) view[view.sheet ? "notice" : "failure"] = message;
  }
  render();
}

let queue = Promise.resolve();
/** Photos that the user only passes are never looked at by the models. */
function inTurn(job) {
  const result = queue.then(job);
  queue = result.catch(() => {});
  return result;
}

let listing = 0;
async function listPhotos(start = 0) {
  const own = ++listing, found = await ask("GET", "photos", { text: byId("filter").value, saved: byId("state").value, start });
  if (own !== listing) return;
  patch(byId("thumbnails"), thumbnails(found));
  patch(byId("pages"), pager({ ...found, start }));
}

/** These need no graph. Each gets the data- attributes of its control. */
const pageActions = {
  previous: () => view.place.previous && openPhoto(view.place.previous),
  next: () => view.place.next && openPhoto(view.place.next),
  browse() {
    byId("gallery").showModal();
    return listPhotos();
  },
  turn: ({ start }) => listPhotos(+start),
  open({ photo }) {
    pageActions.close();
    return openPhoto(photo);
  },
  help: () => byId("help").showModal(),
  close: () => document.querySelector("dialog[open]").close(),
  whole: () => (view.whole = !view.whole),
  retry: ({ photo }) => save(sheets.get(photo)),
  dismiss: ({ photo }) => (photo ? (sheets.get(photo).mine = null) : (view.notice = null)),
  restore({ photo }) {
    const sheet = sheets.get(photo), { graph, nextBox, nextRelation } = sheet.mine;
    Object.assign(sheet, { mine: null, nextBox: sheet.nextBox + nextBox, nextRelation: sheet.nextRelation + nextRelation });
    select();
    edit(graph, null, sheet);
  },
};

/** `word` is what was typed or suggested. */
const graphActions = {
  pick({ box }, { shiftKey }) {
    const key = parseInt(box), others = view.boxes.filter((own) => own !== key), was = view.boxes.includes(key);
    if (!boxOf(key)) return; // a caption or diagram that has yet to catch up
    if (view.mode === "relate" && !was) {
      select([...others, key]);
      focusOn("#editor input");
    } else select(shiftKey ? (was ? others : [...others, key]) : [key]);
  },
  pickRelation: ({ relation }) => relationOf(+relation) && select([], +relation),
  clear() {
    select(view.mode === "relate" ? view.boxes : []);
    view.found = drag = null;
  },
  draw() {
    view.mode = view.mode === "draw" ? null : "draw";
    stage.focus();
  },
  link() {
    if (view.boxes.length !== 1 || view.sheet.graph.boxes.length < 2) return;
    view.mode = "relate";
    focusOn("#objects :not([data-selected])");
  },
  rename({ word }) {
    if (word && word !== boxOf(view.boxes[0]).label) changeBox(view.boxes[0], { label: word });
  },
  describe({ word }) {
    const { key, attributes } = boxOf(view.boxes[0]);
    if (attributes.length >= data.limits.attributes) view.notice = `A box can have ${data.limits.attributes} attributes.`;
    else if (word && !attributes.includes(word)) changeBox(key, { attributes: [...attributes, word] });
  },
  reword({ old, word }) {
    const { key, attributes } = boxOf(view.boxes[0]);
    if (word === old || !attributes.includes(old)) return;
    changeBox(key, { attributes: [...new Set(attributes.map((own) => (own === old ? word : own)).filter(Boolean))] });
  },
  relate({ word }) {
    const relation = relationOf(view.relation) ?? { subject: view.boxes[0], object: view.boxes[1] };
    if (word && word !== relation.predicate) putRelation({ ...relation, predicate: word });
  },
  reverse() {
    const relation = relationOf(view.relation);
    if (relation) putRelation({ ...relation, subject: relation.object, object: relation.subject });
    else select(view.boxes.toReversed());
  },
  remove: deleteSelected,
  pare: () => edit({ relations: view.sheet.graph.relations.filter(({ key, weak }) => !weak || key === view.relation) }),
  accept() {
    if (relationOf(view.relation)?.weak) select();
    accept();
  },
  undo: () => travel("past", "future"),
  redo: () => travel("future", "past"),
  async find({ word }) {
    const found = (view.found = word ? { name: word } : null);
    if (!found) return;
    try {
      found.places = await ask("POST", "find", { photo: view.sheet.photo, name: word }, scene());
    } finally {
      if (view.found === found && !found.places) view.found = null;
    }
    if (view.found === found && document.activeElement.closest("#tools")) focusOn("#found button");
  },
  take({ place }) {
    addBox(view.found.name, view.found.places[place].xyxy);
    view.found = null;
  },
  async figure({ kind }) {
    const { graph, photo } = view.sheet, drawn = drawnRelations(graph).map((own) => graph.relations.indexOf(own));
    const href = URL.createObjectURL(await ask("POST", "figure", { photo, kind }, { ...scene(), drawn }));
    html("a", { href, download: `${photo.split("/").at(-1)}.${kind}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  },
};

async function act(name, given = {}, event = {}) {
  const action = pageActions[name] ?? (view.sheet && graphActions[name]);
  if (!action || !view.place) return;
  try {
    const result = action(given, event);
    render();
    if (!(result instanceof Promise)) return;
    await result;
  } catch ({ message }) {
    view.notice = message;
  }
  render();
}

function focusOn(selector) {
  render();
  const element = document.querySelector(selector);
  element?.focus();
  element?.select?.();
}

const KEYS = {
  n: "next", p: "previous", g: "browse", "?": "help", b: "draw", l: "link", r: "reverse", a: "accept",
  delete: "remove", backspace: "remove", escape: "clear",
};
const FIELDS = { e: "#editor input", f: "#wanted" };
const ARROWS = { arrowleft: [-1, 0], arrowup: [0, -1], arrowright: [1, 0], arrowdown: [0, 1] };

addEventListener("keydown", (event) => {
  const key = event.key?.toLowerCase(), { target } = event; // choosing from a list has no key
  if (!key || event.altKey || event.isComposing || document.querySelector("dialog[open]")) return;
  const typing = target.matches("input"), changed = typing && target.value !== target.defaultValue;
  if (event.ctrlKey || event.metaKey) {
    if (changed || !["z", "y"].includes(key)) return;
    act(key === "z" && !event.shiftKey ? "undo" : "redo");
  } else if (typing) {
    if (key !== "escape") return;
    target.value = target.defaultValue;
    stage.focus();
  } else if (Object.hasOwn(KEYS, key)) act(KEYS[key]);
  else if (Object.hasOwn(FIELDS, key)) focusOn(FIELDS[key]);
  else if (Object.hasOwn(ARROWS, key) && view.boxes.length === 1) nudge(ARROWS[key], event.shiftKey);
  else if (key === "enter" && view.mode === "draw" && target === stage) drawBox([0.4, 0.4, 0.6, 0.6].map((share, side) => share * extent()[side % 2]));
  else return;
  event.preventDefault();
  render();
});

addEventListener("click", (event) => {
  const control = event.target.closest("[data-act]");
  if (control && control.ariaDisabled !== "true") act(control.dataset.act, control.dataset, event);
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

addEventListener("focusout", ({ target }) => {
  const changed = target.form?.matches("[data-live]") && target.value !== target.defaultValue;
  if (changed && !patching) submit(target.form);
});

for (const id of ["filter", "state"]) byId(id).addEventListener("input", () => act("turn", { start: 0 }));
addEventListener("beforeunload", (event) => [...sheets.values()].some(({ unsaved }) => unsaved) && event.preventDefault());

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
    if (node.defaultValue !== fresh.defaultValue) node.value = fresh.defaultValue;
    for (const { name } of [...node.attributes]) if (name !== "open" && !fresh.hasAttribute(name)) node.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    patch(node, [...fresh.childNodes]);
    return node;
  });
  for (const node of [...parent.childNodes]) if (!nodes.includes(node)) node.remove();
  nodes.forEach((node, place) => parent.childNodes[place] === node || parent.insertBefore(node, parent.childNodes[place] ?? null));
}

const PARTS = {
  bar, caption: captionPanel, tools: photoTools, found: foundPlaces, "graph-tools": graphTools,
  editor, lists, stage: photoFrame, board: graphPicture,
};
let patching = false;

function render() {
  const focused = document.activeElement;
  patching = true;
  patch(byId("notices"), notices());
  if (view.place) {
    for (const answer of Object.values(answers)) answer.refresh();
    for (const [id, part] of Object.entries(PARTS)) patch(byId(id), part());
  }
  patching = false;
  if (!focused.isConnected) stage.focus({ preventScroll: true });
  lightUp();
}

for (const [kind, words] of Object.entries(data.words))
  document.body.append(html("datalist", { id: kind }, words.map((value) => html("option", { value }))));
new ResizeObserver(() => requestAnimationFrame(render)).observe(stage);
openPhoto(new URLSearchParams(location.hash.slice(1)).get("photo"));
