// A sheet is one photo's graph, with its history and the version of its file. Graphs are never
// changed in place. Their boxes and relations have keys, which last while their numbers change.

const UNNAMED = "unknown"; // as graph files call a box without a name
const STOPPED = `the studio does not answer. If it has stopped or is on another port, start it with --port ${location.port || 80}, and open its new address in this tab.`;
const RESTARTED = "this tab's address is out of date.";
const token = new URLSearchParams(location.search).get("token");
const view = {
  place: null, // the photo's id, number and neighbours
  total: null,
  sheet: null,
  failure: null, // why the photo has no sheet
  boxes: [], // the keys of those selected
  relation: null,
  mode: null, // "draw", or "relate" while the object is being chosen
  whole: false,
  showWeak: false,
  found: null,
  notice: null,
  restarted: false, // the studio has another token now
};

const address = (path, query) => `${path}?${new URLSearchParams({ ...query, token })}`;
const boxOf = (key) => view.sheet.graph.boxes.find((box) => box.key === key);
const relationOf = (key) => view.sheet.graph.relations.find((relation) => relation.key === key);
const middle = ({ xyxy }) => xyxy[0] + xyxy[2];
const tidy = (text) => text.trim().replace(/\s+/g, " ");

async function ask(method, path, query, body) {
  const response = await fetch(address(path, query), { method, body: body && JSON.stringify(body) })
    .catch(() => Promise.reject(new Error(STOPPED)));
  if (response.ok) return path === "figure" ? response : response.json();
  const { error, wrong_token } = await response.json().catch(() => ({ error: "the studio failed; its terminal says why" }));
  if (wrong_token) view.restarted = true;
  throw Object.assign(new Error(wrong_token ? RESTARTED : error), { status: response.status });
}

/** A relation's key is its number. Boxes get theirs from left to right, as figures colour them. */
function fromFile({ width, height, reviewed, boxes, relations }) {
  const leftToRight = boxes.toSorted((a, b) => middle(a) - middle(b));
  const keys = boxes.map((box) => leftToRight.indexOf(box));
  return {
    width, height, reviewed,
    boxes: boxes.map((box, number) => ({ attributes: [], ...box, key: keys[number] })),
    relations: relations.map((relation, key) => ({ ...relation, key, subject: keys[relation.subject], object: keys[relation.object] })),
  };
}

/** What the user has added has no score. `user_keys` is a text that only the server reads. */
function asFile({ width, height, reviewed, boxes, relations }) {
  const number = (key) => boxes.findIndex((box) => box.key === key);
  return {
    width, height, reviewed,
    boxes: boxes.map(({ label, score, stated, xyxy, attributes, user_keys }) =>
      ({ label, score, stated, xyxy, ...(attributes.length && { attributes }), user_keys })),
    relations: relations.map(({ subject, predicate, object, score, stated, salience, user_keys }) =>
      ({ subject: number(subject), predicate, object: number(object), score, stated, salience, user_keys })),
  };
}

/** The guesses that a picture would leave out. They stay in the file, but are shown only on request. */
const weakGuesses = ({ graph, weak }) => graph.relations.filter(({ key, stated }) => !stated && weak.includes(key));

/** The part of the graph that the user sees. */
function shownGraph() {
  const { graph } = view.sheet, hidden = view.showWeak ? [] : weakGuesses(view.sheet);
  return { ...graph, relations: graph.relations.filter((relation) => !hidden.includes(relation)) };
}

/** Each box's name by its key. Boxes of one name are numbered from left to right. */
function boxNames({ boxes }) {
  const ordered = [...boxes].sort((a, b) => middle(a) - middle(b));
  return new Map(ordered.map((box) => {
    const alike = ordered.filter(({ label }) => label === box.label), name = box.label === UNNAMED ? "?" : box.label;
    return [box.key, alike.length > 1 ? `${name} ${alike.indexOf(box) + 1}` : name];
  }));
}

/** Change the graph, and save it. Changes in a row that have one `series` are undone together. */
function edit(change, series = null, sheet = view.sheet) {
  const graph = { ...sheet.graph, ...change };
  if (sameFile(graph, sheet.graph)) return;
  if (!series || series !== sheet.series) sheet.past.push(sheet.graph);
  Object.assign(sheet, { graph, series, future: [], merged: false });
  save(sheet);
}

function travel(from, to) {
  const { sheet } = view;
  if (!sheet[from].length) return;
  sheet[to].push(sheet.graph);
  Object.assign(sheet, { graph: sheet[from].pop(), series: null });
  view.mode = null;
  forgetGone();
  save(sheet);
}

/** Unselect what is no longer shown. */
function forgetGone() {
  view.boxes = view.boxes.filter(boxOf);
  if (!withKey(shownGraph().relations, view.relation)) view.relation = null;
  if (view.mode === "relate" && !view.boxes.length) view.mode = null;
}

function select(boxes = [], relation = null) {
  Object.assign(view, { boxes, relation, mode: null });
}

// Whatever the user has touched is stated. It keeps the score that the model gave it.

function changeBox(key, change, series) {
  const boxes = view.sheet.graph.boxes.map((box) => (box.key === key ? { ...box, ...change, stated: true } : box));
  edit({ boxes }, series);
}

function addBox(label, xyxy) {
  const { sheet } = view;
  if (sheet.graph.boxes.length >= data.limits.boxes) {
    view.notice = `A graph can have ${data.limits.boxes} boxes here.`;
    return;
  }
  const box = { key: sheet.nextKey++, label, stated: true, xyxy: rounded(xyxy), attributes: [] };
  edit({ boxes: [...sheet.graph.boxes, box] });
  select([box.key]);
}

/** Four digits of the photo's longer side are as fine as a pointer gets. */
function rounded(xyxy) {
  const { width, height } = view.sheet.graph;
  return xyxy.map((value) => +value.toFixed(clamp(3 - Math.floor(Math.log10(Math.max(width, height))), 0, 12)));
}

/** Add a relation or, if it has a key, change it. It takes the place of any that says the same. */
function putRelation(given) {
  const { sheet } = view;
  const relation = { ...given, key: given.key ?? sheet.nextKey++, stated: true };
  const differs = (other) => ["subject", "predicate", "object"].some((part) => other[part] !== relation[part]);
  const relations = sheet.graph.relations.map((own) => (own.key === relation.key ? relation : own)).filter(
    (own) => own === relation || differs(own));
  edit({ relations: relations.includes(relation) ? relations : [...relations, relation] });
  select([], relation.key);
}

function deleteSelected() {
  const { boxes, relations } = view.sheet.graph, gone = (key) => view.boxes.includes(key);
  if (!view.boxes.length && view.relation === null) return;
  edit({
    boxes: boxes.filter(({ key }) => !gone(key)),
    relations: relations.filter(({ key, subject, object }) => key !== view.relation && !gone(subject) && !gone(object)),
  });
  select();
}

/** State all that is shown. It is saved even if nothing changes, in case the file has. */
function accept() {
  const { boxes, relations } = view.sheet.graph, shown = shownGraph().relations;
  const stated = (item) => ({ ...item, stated: true });
  edit({ reviewed: true, boxes: boxes.map(stated), relations: relations.map((relation) => (shown.includes(relation) ? stated(relation) : relation)) });
  if (!view.sheet.unsaved) save(view.sheet);
}
