// The list of requests, and the details of the selected one.
const FIRST_ROWS = 20, MOST_ROWS = 1000;
let rowLimit = FIRST_ROWS, listNumber = 0, selected = null;

function track(record, seconds) {
  const bar = (name, part, words) => {
    const made = element("div", name);
    made.style.left = `${(100 * part.start) / seconds}%`;
    made.style.width = `${(100 * (part.end - part.start)) / seconds}%`;
    made.title = `${words}${part.worker ? ` on ${part.worker}` : ""}: ${duration(part.end - part.start)}`;
    return made;
  };
  return element("div", "track",
    ...record.spans.map((span) => bar(span.name, span, span.name)),
    ...record.waits.map((wait) => bar("wait", wait, `queued for ${wait.awaits.replace("_", " ")}`)),
    ...record.moves.map((move) => bar("move", { ...move, start: move.at, end: move.at }, `moved (${move.cause})`)));
}

const workersOf = (record) => record.workers.join(" → ");

function stateOf(record) {
  const wait = record.is_open && record.waits.findLast((each) => each.end >= record.latency);
  if (wait) return `queued: ${wait.awaits.replace("_", " ")}`;
  if (record.error) return `${record.state === "refused" ? "refused" : "failed"} ${record.status ?? ""}`;
  return ["stop", "length"].includes(record.state) ? `finished (${record.state})` : record.state.replace("_", " ");
}

function requestParts(record, seconds) {
  const moved = record.failovers ? "failed over" : record.moves.length && "moved";
  const flags = [Object.keys(record.missed_targets).length && "slow", moved].filter(Boolean);
  const tiers = Object.entries(record.cached_tokens_by_tier).sort((a, b) => b[1] - a[1]).map(([tier]) => tier);
  const why = record.error ?? (flags.length ? record.explanation : "");
  return [
    element("span", "id", [...new Set([record.client_request_id ?? record.request_id, record.request_id])].join(" · ")),
    element("span", "facts",
      element("b", record.error ? "problem" : "", stateOf(record)),
      ...flags.map((flag) => element("b", "flag", flag)),
      element("span", "faint", workersOf(record)),
      element("span", "faint", record.attempts ? `${record.prompt_tokens} → ${record.output_tokens} tokens` : ""),
      element("span", "faint tiers", tiers.length ? `cached in ${tiers.join(", ")}` : ""),
      element("span", "latency", duration(record.latency))),
    track(record, seconds),
    element("span", record.error ? "why problem" : "why faint", why)];
}

// `isAsked` if the user has just changed what is listed, which then changes even while it is held.
async function listRequests(isAsked = false) {
  if (byId("hold").checked && !isAsked) return;
  const number = ++listNumber, search = byId("search").value, show = byId("show").value;
  const found = await read("requests", { search, show, limit: rowLimit });
  if (number !== listNumber) return;  // a later question has been asked
  const { requests } = found, seconds = Math.max(1e-6, ...requests.map((record) => record.latency));
  keepRows(byId("timelines"), requests, (record) => record.key, () => button("timeline"), (row, record) => {
    row.onclick = () => selectRequest(record);
    fill(row, [record, seconds], () => requestParts(record, seconds));
  });
  const none = search || show !== "all" ? "No request that is still kept matches." : "No request yet.";
  say("found", requests.length ? `${requests.length} shown, of ${found.open} open and ${found.ended} ended` : none);
  byId("more").hidden = requests.length >= Math.min(MOST_ROWS, found.open + found.ended);
}

function listAgain(limit = FIRST_ROWS) {
  rowLimit = Math.min(limit, MOST_ROWS);
  listRequests(true).catch((error) => say("found", `The list cannot be read: ${error.message}`));
}

function searchRequests(id) {
  byId("search").value = id;
  byId("show").value = "all";
  byId("search").focus();
  listAgain();
}

function showDetails(record) {
  selected = record;
  const timed = (seconds) => seconds !== null && duration(seconds);
  const hits = Object.entries(record.cached_tokens_by_tier).map(([tier, tokens]) => `, ${tokens} from ${tier}`);
  const facts = {
    "Id": record.request_id,
    "X-Request-Id": record.client_request_id !== record.request_id && record.client_request_id,
    "State": stateOf(record),
    "Error": record.error,
    "Why": record.explanation,
    "Workers": workersOf(record),
    "Arrived": clock(record.arrival_time),
    "Latency": timed(record.latency),
    "First token": timed(record.time_to_first_token),
    "Mean gap": timed(record.time_per_output_token),
    "Longest gap": timed(record.longest_gap),
    "Tokens": record.attempts && `${record.prompt_tokens} in the prompt (${record.cached_tokens} cached${hits.join("")}), ` +
      `and ${record.output_tokens} of output`,
  };
  fill(byId("facts"), facts, () => Object.entries(facts).filter(([, value]) => value)
    .flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)]));
  byId("own-track").replaceChildren(track(record, record.latency || 1));
  if (document.activeElement !== byId("record")) byId("record").value = JSON.stringify(record, null, 2);
}

function selectRequest(record) {
  showDetails(record);
  say("copied", "");
  byId("details").showModal();
  followSelected().catch(() => {});  // the next poll reports a router that does not answer
}

// Brings the selected request up to date until it has been answered.
async function followSelected() {
  if (!byId("details").open || (selected.status && selected.explanation !== undefined)) return;
  const [record] = (await read("requests", { key: selected.key })).requests;
  if (record?.key === selected.key && record.request_id === selected.request_id) showDetails(record);
}

// `navigator.clipboard` is missing on a page that is not served over HTTPS or from this machine.
function copy(text) {
  const field = byId("record"), whole = field.value, pressed = document.activeElement;
  field.value = text;
  field.focus({ preventScroll: true });
  field.select();
  say("copied", document.execCommand("copy") ? "Copied." : "The browser refused; select the text and copy it.");
  field.value = whole;
  pressed.focus();
}

byId("search").addEventListener("input", () => listAgain());
byId("show").addEventListener("change", () => listAgain());
byId("more").addEventListener("click", () => listAgain(2 * rowLimit));
byId("copy-id").addEventListener("click", () => copy(selected.request_id));
byId("copy-all").addEventListener("click", () => copy(JSON.stringify(selected, null, 2)));
byId("close").addEventListener("click", () => byId("details").close());
