// What each control does, by the name in its data-act.

const byId = (id) => document.getElementById(id);

const NOT_ACCEPTED = "Not accepted: the graph had not loaded. Accept it once you have seen it.";

let visit = 0; // counts the photos opened, so that a late answer for an earlier one is dropped
let lastPlace = Promise.resolve(null);

/** `choose` gets the last place that was asked for, which may not be shown yet, and returns a photo. */
async function openPhoto(choose) {
  const own = ++visit, asked = lastPlace.then((last) => ask("GET", "place", { photo: choose(last) }));
  lastPlace = asked.catch(() => view.place);
  try {
    const place = await asked;
    if (own !== visit) return;
    Object.assign(view, { place, sheet: null, failure: null, found: null, notice: null, showWeak: false });
    select();
    history.replaceState(null, "", `#${new URLSearchParams({ photo: place.photo })}`);
    document.title = `${place.photo} · Studio`;
    render();
    const sheet = await inTurn(() => own === visit && loadSheet(place.photo));
    if (own === visit) view.sheet = sheet;
    view.total ??= await ask("GET", "count");
  } catch ({ message }) {
    if (own === 1 && !view.place) return openPhoto(() => "").then(() => (view.notice = message)).then(render);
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
/** `where` has the page's `start`, or a `photo` that is on it. Returns its photos, unless another page was asked for since. */
async function listPhotos(where) {
  const own = ++listing, found = await ask("GET", "photos", { text: byId("filter").value, reviewed: byId("state").value, ...where });
  if (own !== listing) return [];
  patch(byId("thumbnails"), thumbnails(found));
  patch(byId("pages"), pager(found));
  byId("gallery").scrollTop = 0;
  return found.photos;
}

/** These need no graph. Each gets the data- attributes of its control. */
const pageActions = {
  previous: () => view.place.previous && openPhoto((last) => last.previous ?? last.photo),
  next: () => view.place.next && openPhoto((last) => last.next ?? last.photo),
  async browse() {
    byId("gallery").showModal();
    await listPhotos({ photo: view.place.photo });
    document.querySelector("#thumbnails [aria-current=true]")?.scrollIntoView({ block: "center" });
  },
  turn: ({ start }) => listPhotos({ start }),
  async openFirst() {
    const [first] = await listPhotos({ start: 0 });
    if (first && byId("gallery").open) await pageActions.open(first);
  },
  open({ photo }) {
    pageActions.close();
    return openPhoto(() => photo);
  },
  help: () => byId("help").showModal(),
  close: () => document.querySelector("dialog[open]").close(),
  whole: () => (view.whole = !view.whole),
  accept() {
    if (view.notice === NOT_ACCEPTED) view.notice = null;
    if (view.sheet) accept();
    else view.notice = NOT_ACCEPTED;
  },
  learn: startLearning,
  closeResult: () => (resultShown = false),
  openDoubtful() {
    resultShown = false;
    return openPhoto(() => learning.first);
  },
  retry: ({ photo }) => save(sheets.get(photo)),
  discard({ photo }) {
    sheets.delete(photo);
    if (photo === view.place.photo) return openPhoto(() => photo);
  },
  dismiss: ({ photo }) => (photo ? (sheets.get(photo).held = []) : (view.notice = null)),
  restore({ photo }) {
    select();
    putBack(sheets.get(photo));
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
  pickRelation: ({ relation }) => withKey(shownGraph().relations, +relation) && select([], +relation),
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
    if (!word || attributes.includes(word)) return;
    if (attributes.length >= data.limits.attributes) view.notice = `A box can have ${data.limits.attributes} attributes.`;
    else changeBox(key, { attributes: [...attributes, word] });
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
  showWeak() {
    view.showWeak = !view.showWeak;
    forgetGone();
  },
  pare() {
    const { graph } = view.sheet, weak = weakGuesses(view.sheet);
    edit({ relations: graph.relations.filter((relation) => !weak.includes(relation)) });
    select();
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
    const { name, xyxy } = offers()[place];
    addBox(name, xyxy);
    view.found = null;
  },
  takeOver({ place }) {
    const { name, twin, isNamed } = offers()[place];
    if (!isNamed) changeBox(twin.key, { label: name });
    select([twin.key]);
    view.found = null;
  },
  async figure({ kind }) {
    const { sheet } = view, { photo } = sheet, { value: diagram } = await answers.diagram.settled();
    if (sheet !== view.sheet) return;
    const graph = shownGraph(), drawn = drawnRelations(graph).map((own) => graph.relations.indexOf(own));
    const look = { colours: graph.boxes.map(({ key }) => key), centres: diagram?.nodes.map(({ place }) => place.slice(0, 2)) };
    const response = await ask("POST", "figure", { photo, kind }, { ...scene(), drawn, ...look });
    const href = URL.createObjectURL(await response.blob()), warning = response.headers.get("Studio-Warning");
    if (warning) view.notice = `The ${kind.toUpperCase()} is saved, but ${decodeURIComponent(warning)}.`;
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
