// Keeping each sheet in step with its file, which other tabs and programs may change too.
//
// A sheet's `base` is the graph that the file had at `version`. A change that clashed with the file's
// is `held`, as the pair of graphs that it leads `from` and `to`, until the user decides.

const POLL = 1500; // milliseconds between looks at the open photo's file
const STORAGE = `studio ${data.folders}`;
const sheets = new Map(); // by photo

const isPending = ({ unsaved, held }) => unsaved || held.length > 0;
const sameFile = (a, b) => Boolean(a && b) && same(asFile(a), asFile(b));

/** Fetch a photo's graph. If this tab has had it before, the history goes on. */
async function loadSheet(photo) {
  const known = sheets.get(photo);
  if (known && isPending(known)) return known;
  const file = await ask("GET", "graph", { photo });
  if (known?.origin.fingerprint === file.origin.fingerprint) {
    if (known.version !== file.version) takeIn(known, file);
    return Object.assign(known, { trouble: null });
  }
  const graph = fromFile(file.graph), { version, origin } = file;
  const sheet = {
    photo, version, origin, graph, base: graph, draft: version ? null : graph, ownsFile: !version,
    past: [], future: [], held: [], unanswered: [],
    weak: file.weak, nextKey: Math.max(graph.boxes.length, graph.relations.length),
  };
  sheets.set(photo, sheet);
  return sheet;
}

/** One save at a time, each on top of the last one's version. Back at the draft, a file that no one else wrote to goes. */
function save(sheet) {
  sheet.unsaved = true;
  if (!sheet.saving) sheet.saved = putAll(sheet);
  return sheet.saved;
}

async function putAll(sheet) {
  Object.assign(sheet, { saving: true, trouble: null });
  try {
    while (sheet.unsaved) await put(sheet);
  } catch (error) {
    sheet.trouble = error.message;
  }
  sheet.saving = false;
  render();
}

async function put(sheet) {
  const { graph, photo, version, origin } = sheet;
  const isDraft = sheet.ownsFile && sameFile(graph, sheet.draft);
  sheet.unanswered.push(graph); // it may reach the file although no answer comes
  remember();
  try {
    const saved = await ask("PUT", "graph", { photo }, { graph: isDraft ? null : asFile(graph), version, origin });
    Object.assign(sheet, { version: saved.version, base: graph, unanswered: [], unsaved: sheet.graph !== graph });
  } catch (error) {
    if (error.status) sheet.unanswered.pop();
    if (error.status !== 409) throw error;
    takeIn(sheet, await ask("GET", "graph", { photo }));
  }
}

/** Merge a newer file into the sheet, and into its history, so that Undo leaves others' changes alone. */
function takeIn(sheet, file) {
  const found = fromFile(file.graph), fitted = (graph) => scaled(graph, found.width, found.height);
  const isFound = (graph) => sameFile(graph, found);
  const known = fitted(sheet.unanswered.findLast(isFound) ?? sheet.base), mine = fitted(sheet.graph);
  const theirs = rekeyed(found, known, () => sheet.nextKey++);
  const wasDeleted = !file.version && !isFound(sheet.draft); // and not by another tab's Undo
  const base = wasDeleted && sheet.unsaved ? theirs : known;

  const graph = merge(base, theirs, mine), wanted = merge(base, mine, theirs);
  const held = sheet.held.map(({ from, to }) => ({ from: fitted(from), to: fitted(to) }));
  if (!same(contents(graph), contents(wanted))) held.push({ from: graph, to: wanted });
  const [past, future] = [sheet.past, sheet.future].map((steps) =>
    steps.map((step) => merge(base, theirs, fitted(step))).filter((step, n, all) => !sameFile(step, all[n + 1] ?? graph)));
  const isNew = ({ key }) => !withKey(known.relations, key);
  Object.assign(sheet, {
    origin: file.version ? sheet.origin : { ...sheet.origin, head: file.origin.head },
    graph, held, past, future, version: file.version, base: theirs, draft: file.version ? sheet.draft : theirs, ownsFile: !file.version,
    weak: [...sheet.weak, ...file.weak.map((number) => theirs.relations[number]).filter(isNew).map(({ key }) => key)],
    unsaved: !sameFile(graph, theirs), unanswered: [], series: null, merged: !sameFile(graph, mine),
  });
  if (sheet === view.sheet) forgetGone();
}

/** The graph for another size of its photo. */
function scaled(graph, width, height) {
  const factors = [width / graph.width, height / graph.height];
  const boxes = graph.boxes.map((box) => ({ ...box, xyxy: box.xyxy.map((value, side) => value * factors[side % 2]) }));
  return { ...graph, width, height, boxes };
}

/** Make the held changes on top of the graph as it is now. */
function putBack(sheet) {
  const graph = sheet.held.reduce((current, { from, to }) => merge(from, to, current), sheet.graph);
  sheet.held = [];
  edit(graph, null, sheet);
}

let polling = false;

async function poll() {
  if (polling || document.hidden || view.restarted) return;
  polling = true;
  try {
    await saveOnceAnswered();
    await follow();
    await followLearning();
  } finally {
    polling = false;
  }
  if (view.restarted) render();
}

/** Save again what found no studio, once one answers. */
async function saveOnceAnswered() {
  for (const sheet of [...sheets.values()].filter(({ trouble }) => trouble === STOPPED)) {
    const answers = await ask("GET", "graph", { photo: sheet.photo, known: sheet.version }).then(() => true, ({ status }) => status);
    if (answers && sheets.get(sheet.photo) === sheet) await save(sheet);
  }
}

/** Follow the open photo's file, unless the user is in the middle of a change. */
async function follow() {
  const { sheet } = view, version = sheet?.version;
  const isIdle = () => sheet.version === version && !sheet.unsaved && !clicking && !drag && !isTyping();
  if (!sheet || !isIdle()) return;
  const before = sheet.trouble;
  const answer = await ask("GET", "graph", { photo: sheet.photo, known: version }).catch((error) => ({ error }));
  if (!isIdle()) return;
  sheet.trouble = answer.error?.status === 400 ? answer.error.message : null; // a stopped studio has lost nothing
  if (answer.graph) takeIn(sheet, answer);
  if (answer.graph || sheet.trouble !== before) render();
}

/** Keep what is not in a file yet in the tab's own storage, which outlasts a reload. */
function remember() {
  const pending = [...sheets.values()].filter(isPending).map((sheet) => ({ ...sheet, past: [], future: [], saving: false, saved: null }));
  try {
    if (pending.length) sessionStorage.setItem(STORAGE, JSON.stringify(pending));
    else sessionStorage.removeItem(STORAGE);
  } catch {} // storage is switched off; the page still asks before it is left
}

function recall() {
  try {
    for (const sheet of JSON.parse(sessionStorage.getItem(STORAGE)) ?? []) sheets.set(sheet.photo, sheet);
  } catch {}
  for (const sheet of sheets.values()) if (sheet.unsaved) save(sheet);
}
