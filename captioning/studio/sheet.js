// A sheet is one photo's graph, with its history and the version of its file. Graphs are never
// changed in place. Their boxes and relations have keys, which last while their numbers change.

const UNNAMED = "unknown"; // as graph files call a box without a name
const token = new URLSearchParams(location.search).get("token");
const sheets = new Map(); // by photo
const view = {
  place: null, // the photo's id, number and neighbours
  total: null,
  sheet: null,
  failure: null, // why the photo has no sheet
  boxes: [], // the keys of those selected
  relation: null,
  mode: null, // "draw", or "relate" while the object is being chosen
  whole: false,
  found: null,
  notice: null,
};

const address = (path, query) => `${path}?${new URLSearchParams({ ...query, token })}`;
const boxOf = (key) => view.sheet.graph.boxes.find((box) => box.key === key);
const relationOf = (key) => view.sheet.graph.relations.find((relation) => relation.key === key);
const middle = ({ xyxy }) => xyxy[0] + xyxy[2];
const tidy = (text) => text.trim().replace(/\s+/g, " ");

async function ask(method, path, query, body) {
  const response = await fetch(address(path, query), { method, body: body && JSON.stringify(body) })
    .catch(() => Promise.reject(new Error("the studio does not answer; has it been stopped?")));
  if (response.ok) return path === "figure" ? response.blob() : response.json();
  const { error } = await response.json().catch(() => ({ error: "the studio failed; its terminal says why" }));
  throw Object.assign(new Error(error), { status: response.status });
}

/** Fetch a photo's graph. If its file is as this tab left it, the history goes on. */
async function loadSheet(photo) {
  const known = sheets.get(photo);
  if (known?.unsaved) return known;
  const { graph, version } = await ask("GET", "graph", { photo });
  if (known?.version === version) return known;
  const leftToRight = [...graph.boxes].sort((a, b) => middle(a) - middle(b)); // as figures colour them
  const keys = graph.boxes.map((box) => leftToRight.indexOf(box));
  const boxes = graph.boxes.map(({ label, score, xyxy, ...rest }, number) => {
    const words = Array.isArray(rest.attributes) && rest.attributes.every((word) => typeof word === "string");
    const attributes = words ? rest.attributes.filter(tidy) : [];
    if (words) delete rest.attributes; // anything else there is the user's own, and stays
    return { key: keys[number], label, score, xyxy, attributes, rest };
  });
  const relations = graph.relations.map(({ subject, predicate, object, score, ...rest }, key) =>
    ({ key, subject: keys[subject], predicate, object: keys[object], score, rest }));
  const sheet = {
    photo, version, past: [], future: [], nextBox: boxes.length, nextRelation: relations.length,
    graph: { width: graph.width, height: graph.height, boxes, relations },
  };
  if (!version) sheet.draft = sheet.graph;
  sheets.set(photo, sheet);
  return sheet;
}

function asFile({ width, height, boxes, relations }) {
  const number = (key) => boxes.findIndex((box) => box.key === key);
  return {
    width, height,
    boxes: boxes.map(({ label, score, xyxy, attributes, rest }) =>
      ({ label, score, xyxy, ...rest, ...(attributes.length && { attributes }) })),
    relations: relations.map(({ subject, predicate, object, score, rest }) =>
      ({ subject: number(subject), predicate, object: number(object), score, ...rest })),
  };
}

/** Each box's name by its key. Boxes of one name are numbered from left to right. */
function boxNames({ boxes }) {
  const ordered = [...boxes].sort((a, b) => middle(a) - middle(b));
  return new Map(ordered.map((box) => {
    const alike = ordered.filter(({ label }) => label === box.label), name = box.label === UNNAMED ? "?" : box.label;
    return [box.key, alike.length > 1 ? `${name} ${alike.indexOf(box) + 1}` : name];
  }));
}

/** One save at a time, each on top of the last one's version. Back at the draft, the file goes. */
async function save(sheet) {
  sheet.unsaved = true;
  if (sheet.saving) return;
  Object.assign(sheet, { saving: true, trouble: null });
  try {
    while (sheet.unsaved) {
      const { graph, photo, version } = sheet;
      const body = { graph: graph === sheet.draft ? null : asFile(graph), version };
      sheet.version = (await ask("PUT", "graph", { photo }, body)).version;
      sheet.unsaved = sheet.graph !== graph;
    }
  } catch (error) {
    sheet.trouble = error.message;
    if (error.status === 409) await giveWay(sheet);
  }
  sheet.saving = false;
  render();
}

/** Show the file as another tab has left it, and keep this tab's graph in case the user wants it. */
async function giveWay(sheet) {
  sheets.delete(sheet.photo);
  try {
    const theirs = Object.assign(await loadSheet(sheet.photo), { mine: sheet });
    if (view.sheet === sheet) Object.assign(view, { sheet: theirs, boxes: [], relation: null, mode: null });
  } catch {
    sheets.set(sheet.photo, sheet); // it stays unsaved, with its trouble
  }
}

/** Change the graph, and save it. Changes in a row that have one `series` are undone together. */
function edit(change, series = null, sheet = view.sheet) {
  const graph = { ...sheet.graph, ...change };
  if (sheet.graph !== sheet.draft && JSON.stringify(graph) === JSON.stringify(sheet.graph)) return;
  if (!series || series !== sheet.series) sheet.past.push(sheet.graph);
  Object.assign(sheet, { graph, series, future: [] });
  save(sheet);
}

function travel(from, to) {
  const { sheet } = view;
  if (!sheet[from].length) return;
  sheet[to].push(sheet.graph);
  Object.assign(sheet, { graph: sheet[from].pop(), series: null });
  view.boxes = view.boxes.filter(boxOf);
  if (!relationOf(view.relation)) view.relation = null;
  view.mode = null;
  save(sheet);
}

function select(boxes = [], relation = null) {
  Object.assign(view, { boxes, relation, mode: null });
}

// Whatever the user has touched scores 1: it is stated, and no longer a guess.

function changeBox(key, change, series) {
  const boxes = view.sheet.graph.boxes.map((box) => (box.key === key ? { ...box, ...change, score: 1 } : box));
  edit({ boxes }, series);
}

function addBox(label, xyxy) {
  const { sheet } = view;
  if (sheet.graph.boxes.length >= data.limits.boxes) {
    view.notice = `A graph can have ${data.limits.boxes} boxes here.`;
    return;
  }
  const box = { key: sheet.nextBox++, label, score: 1, xyxy: rounded(xyxy), attributes: [] };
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
  const relation = { ...given, key: given.key ?? sheet.nextRelation++, score: 1 };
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

function accept() {
  const { boxes, relations } = view.sheet.graph, stated = (item) => ({ ...item, score: 1 });
  edit({ boxes: boxes.map(stated), relations: relations.map(stated) });
}
