// The caption, the suggestions and the diagram: what the server works out from the graph.

/** The graph and the selection, by numbers, as the server takes them. */
function scene() {
  const graph = shownGraph(), number = (items) => (key) => items.findIndex((item) => item.key === key);
  const relations = view.relation === null ? [] : [view.relation].map(number(graph.relations));
  const latest = latestCorrection(view.sheet).map(number(graph.boxes));
  return { graph: asFile(graph), boxes: view.boxes.map(number(graph.boxes)), relations, whole: view.whole, latest };
}

/** The keys of the boxes that the latest correction changed or related. Accepting and deleting correct none. */
function latestCorrection({ past, graph }) {
  for (let step = past.length - 1; step >= 0; step--) {
    const after = past[step + 1] ?? graph;
    const changed = (kind) => after[kind].filter((item) => withKey(graph[kind], item.key) && differsFrom(past[step][kind], item));
    const keys = [...changed("boxes").map(({ key }) => key), ...changed("relations").flatMap(ends)].filter(boxOf);
    if (keys.length) return [...new Set(keys)];
  }
  return [];
}

/**
 * Keeps an answer up to date, with one request at a time, so that no queue builds up behind fast edits.
 * `question()` is what the answer depends on, and `body(question, last)` what is sent.
 */
function asker(path, question, body = (asked) => asked) {
  let asked = null, last = {}, busy = false, request = null;
  const current = () => ({ ...(last.sheet === view.sheet && last), stale: busy || !view.sheet });
  async function refresh() {
    const { sheet } = view, now = sheet && !busy && question(), text = JSON.stringify(now);
    if (!now || (text === asked && last.sheet === sheet)) return;
    const context = { sheet, graph: shownGraph(), selection: selectionKey() };
    request = ask("POST", path, { photo: sheet.photo }, body(now, current()));
    [asked, busy] = [text, true];
    last = { ...context, ...(await request.then((value) => ({ value }), ({ message }) => ({ error: message }))) };
    busy = false;
    render();
  }
  /** The answer to the question as it is now. */
  async function settled() {
    for (refresh(); busy; refresh()) await request.catch(() => {});
    return current();
  }
  return { current, refresh, settled };
}

const answers = {
  caption: asker("caption", () => ({ ...scene(), keys: [shownGraph().boxes, shownGraph().relations].flat().map(({ key }) => key) })),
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
  const graph = shownGraph(), names = boxNames(graph), number = (key) => graph.boxes.findIndex((box) => box.key === key);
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
