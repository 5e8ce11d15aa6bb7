"use strict";
// Whatever comes from the cluster enters the page as text nodes, never as markup.
const POLL_MS = 1000, PATIENCE_MS = 10000, PLOTTED = 300, BARS = 16, JOBS = 100;
const TIERS = ["host", "disk", "peer"];
const byId = (id) => document.getElementById(id);
let key = sessionStorage.getItem("baton-key") || "";
let earlier = { at: 0, workers: new Map() };
let firstSeen = new Map();  // each running job's time and count, for its rate
let trying = null;
let picture = null;  // as a data: URL
const hasSeveralModels = "severalModels" in document.body.dataset;
let model = hasSeveralModels ? new URLSearchParams(location.search).get("model") : null;

class NeedsKey extends Error {}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function duration(seconds) {
  return seconds < 1 ? `${+(1000 * seconds).toPrecision(3)} ms` : `${+seconds.toPrecision(3)} s`;
}

const percent = (part, whole) => `${Math.round((100 * part) / Math.max(1, whole))}%`;

// Paths are relative, so the page also works behind a proxy's prefix.
function ask(path, options = { signal: AbortSignal.timeout(PATIENCE_MS) }) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  return fetch(path, { ...options, headers });
}

async function call(path, options) {
  const response = await ask(path, options);
  if (response.status === 401) throw new NeedsKey("The API key is missing or wrong.");
  if (!response.ok) {
    const answer = await response.json().catch(() => null);
    throw new Error(answer?.error?.message || `HTTP ${response.status}`);
  }
  return response;
}

const ofModel = (path) => (model ? `${path}${path.includes("?") ? "&" : "?"}model=${encodeURIComponent(model)}` : path);
const read = async (path) => (await call(ofModel(path))).json();

// Offers the choice of models, and returns the health of the chosen one. Only the key's holder is told their names.
async function showModels() {
  const { models } = await (await ask("health")).json();
  if (!models) throw new NeedsKey();
  const names = Object.keys(models), choice = byId("models");
  if (!names.includes(model)) model = names.find((name) => models[name].status === "ready") ?? names[0];
  if (choice.hidden) choice.replaceChildren(...names.map((name) => new Option(name, name, false, name === model)));
  choice.hidden = false;
  return models[model];
}

byId("models").addEventListener("change", ({ target }) => (location.search = new URLSearchParams({ model: target.value })));

function meter(label, part, whole) {
  const filled = element("div", "");
  filled.style.width = percent(Math.min(part, whole), whole);
  return element("div", "", element("span", "faint", label), element("div", "meter", filled));
}

function showCluster(info) {
  const now = performance.now() / 1000, groups = info.current_workers;
  const workers = new Map([...groups.context_servers, ...groups.generation_servers].map((w) => [w.name, w]));
  const rate = (worker, count) =>
    Math.max(0, worker[count] - (earlier.workers.get(worker.name) ?? worker)[count]) / (now - earlier.at);
  const sum = (of) => [...workers.values()].reduce((total, worker) => total + of(worker), 0);
  for (const [role, count] of [["context", "prompt_tokens_computed"], ["generation", "tokens_generated"]]) {
    const rows = groups[`${role}_servers`].map((w) => {
      const running = w.active_requests - w.queued_requests;
      return element("div", "worker",
        element("b", "", w.name, element("span", "problem", w.is_draining ? (w.active_requests ? " draining" : " drained") : "")),
        meter(`${running} of ${w.max_batch_size} batch slots`, running, w.max_batch_size),
        meter(`KV ${percent(w.used_blocks, w.total_blocks)}`, w.used_blocks, w.total_blocks),
        element("span", "", `${Math.round(rate(w, count))} tokens/s, ${w.queued_requests} queued`));
    });
    byId(role).replaceChildren(...(rows.length ? rows : [element("span", "faint", "None: the others run both phases.")]));
  }
  const encoders = groups.encoder_servers ?? [];
  byId("encoders").hidden = !encoders.length;
  byId("encoder").replaceChildren(...encoders.map((w) => element("div", "worker",
    element("b", "", w.name, element("span", "problem", w.is_draining ? " draining" : "")),
    element("span", "", `${w.crops_encoded} crops encoded`),
    element("span", "", `${w.crop_cache_hits} cache hits`),
    element("span", "", `${w.active_requests} open`))));
  const queries = sum((w) => w.prefix_cache_queries);
  const tierHits = TIERS.map((tier) => [tier, sum((w) => w.cache_tiers[tier]?.hit_tokens ?? 0)]).filter(([, hits]) => hits);
  const tierFaults = sum((w) => Object.values(w.cache_tiers).flatMap((tier) => Object.values(tier.faults)).reduce((a, b) => a + b, 0));
  const drafts = sum((w) => w.draft_tokens);
  const totals = {
    "Open requests": info.router.open_prompts,
    "Queued": info.router.queued_prompts,
    "Prompt tokens/s": Math.round(sum((w) => rate(w, "prompt_tokens_computed"))),
    "Output tokens/s": Math.round(sum((w) => rate(w, "tokens_generated"))),
    "Cache hits": percent(sum((w) => w.prefix_cache_hits), queries),
    ...Object.fromEntries(tierHits.map(([tier, hits]) => [`From ${tier}`, percent(hits, queries)])),
    ...(tierFaults && { "Cache faults": tierFaults }),
    "KV moved": `${Math.round(sum((w) => w.bytes_received) / 1e6)} MB`,
    ...(drafts && { "Drafts accepted": percent(sum((w) => w.accepted_draft_tokens), drafts) }),
    "Failovers": info.router.failovers,
    "Refusals": info.router.refusals,
  };
  byId("totals").replaceChildren(...Object.entries(totals).map(([name, value]) =>
    element("div", "", element("dt", "", name), element("dd", "", value))));
  earlier = { at: now, workers };
}

function plot(id, records, field) {
  const [left, right, top, bottom] = [52, 594, 8, 110];
  const points = records.filter((record) => record[field] !== null);
  const values = points.map((record) => record[field]).sort((a, b) => a - b);
  const at = (share) => duration(values[Math.ceil(share * values.length) - 1]);
  byId(`${id}-summary`).textContent = values.length ? `median ${at(0.5)}, p99 ${at(0.99)}` : "no request yet";
  if (!values.length) return byId(id).replaceChildren();
  const unit = 10 ** Math.floor(Math.log10(values.at(-1) || 1e-3)), most = unit * Math.max(1, Math.ceil(values.at(-1) / unit));
  const times = points.map((record) => record.arrival_time), first = Math.min(...times), last = Math.max(...times);
  const y = (value) => bottom - ((bottom - top) * value) / most;
  const x = (time) => left + 4 + ((right - left - 8) * (time - first)) / (last - first || 1);
  const clock = (time) => new Date(1000 * time).toLocaleTimeString();
  byId(id).replaceChildren(
    ...[0, most / 2, most].flatMap((value) => [
      shape("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
      shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, duration(value))]),
    shape("text", { x: left, y: 126 }, clock(first)),
    shape("text", { x: right, y: 126, "text-anchor": "end" }, clock(last)),
    ...points.map((record) => shape("circle", { cx: x(record.arrival_time), cy: y(record[field]), r: 3 },
      shape("title", {}, `${record.request_id}: ${duration(record[field])}`))));
}

function showTimelines(records) {
  const shown = records.sort((a, b) => b.arrival_time - a.arrival_time).slice(0, BARS);
  const longest = Math.max(1e-6, ...shown.map((record) => record.latency));
  const rows = shown.map((record) => {
    const bars = record.spans.map((span) => {
      const bar = element("div", span.name);
      bar.style.left = `${(100 * span.start) / longest}%`;
      bar.style.width = `${(100 * (span.end - span.start)) / longest}%`;
      bar.title = `${span.name}${span.worker ? ` on ${span.worker}` : ""}: ${duration(span.end - span.start)}`;
      return bar;
    });
    const hits = Object.entries(record.cached_tokens_by_tier).sort((a, b) => b[1] - a[1]);
    const row = element("div", "timeline",
      element("span", record.error ? "problem" : "", record.request_id),
      element("span", "faint", `${record.prompt_tokens} → ${record.output_tokens}`),
      element("div", "track", ...bars),
      element("span", "faint tiers", hits.map(([tier]) => tier).join(", ")),
      element("span", "faint", duration(record.latency)));
    row.title = `${record.request_id}: ${record.error || record.state}. ${record.prompt_tokens} prompt tokens, ` +
      `${record.cached_tokens} of them cached${hits.map(([tier, tokens]) => `, ${tokens} from ${tier}`).join("")}, ` +
      `and ${record.output_tokens} output tokens`;
    return row;
  });
  byId("timelines").replaceChildren(...(rows.length ? rows : [element("span", "faint", "No request yet.")]));
}

function timeLeft(seconds) {
  const [size, unit] = [[86400, "days"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.ceil(seconds / size)} ${unit}`;
}

function showJobs(page) {
  const now = performance.now() / 1000, seen = new Map();
  byId("batches").hidden = !page.data.length;
  byId("batches-summary").textContent = page.has_more ? `the newest ${JOBS}` : "";
  byId("jobs").replaceChildren(...page.data.map((job) => {
    const { total, completed, failed } = job.request_counts, finished = completed + failed;
    let note = job.errors?.data[0].message ?? new Date(1000 * job.created_at).toLocaleString();
    if (job.status === "in_progress" && !job.errors) {
      const [since, before] = seen.set(job.id, firstSeen.get(job.id) ?? [now, finished]).get(job.id);
      const rate = (finished - before) / (now - since);
      if (rate > 0) note = `${+rate.toPrecision(3)} requests/s, ${timeLeft((total - finished) / rate)} left`;
    }
    return element("div", "job",
      element("span", "", job.id),
      element("b", ["failed", "expired"].includes(job.status) ? "problem" : "", job.status.replace("_", " ")),
      meter(`${completed} of ${total} completed${failed ? `, ${failed} failed` : ""}`, finished, total),
      element("span", job.errors ? "problem" : "faint", note));
  }));
  firstSeen = seen;
}

function showStatus(text, isProblem) {
  byId("status").textContent = text;
  byId("status").className = isProblem ? "problem" : "";
}

function askForKey(problem) {
  showStatus("Locked", true);
  byId("key-problem").textContent = problem;
  byId("main").hidden = true;
  byId("key-form").hidden = false;
  byId("key").focus();
}

async function poll() {
  try {
    const health = hasSeveralModels && !document.hidden && (await showModels());
    if (health?.status === "failed") {
      showStatus(`Failed: ${health.cause}`, true);
      byId("main").hidden = true;
    } else if (!document.hidden) {
      const [info, live, ended] = await Promise.all(
        ["cluster_info", `request_stats?limit=${BARS / 2}`, `perf_metrics?limit=${PLOTTED}`].map(read));
      if (!hasSeveralModels) byId("model").textContent ||= (await read("v1/models")).data[0].id;
      showCluster(info);
      showJobs(await read(`v1/batches?limit=${JOBS}`).catch(() => ({ data: [] })));
      plot("ttft", ended, "time_to_first_token");
      plot("itl", ended, "time_per_output_token");
      const hasEnded = (one) => ended.some((other) =>
        other.request_id === one.request_id && Math.abs(other.arrival_time - one.arrival_time) < 1e-3);
      showTimelines([...live.filter((record) => !hasEnded(record)), ...ended]);
      showStatus(info.is_ready ? "Ready" : "Not ready", !info.is_ready);
      byId("main").hidden = false;
    }
  } catch (error) {
    if (error instanceof NeedsKey) return askForKey(key ? "That key is wrong." : "");
    showStatus(`No answer from the router (${error.message})`, true);
  }
  setTimeout(poll, POLL_MS);
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!/^[!-~]+$/.test(byId("key").value.trim())) return askForKey("A key is ASCII, with no spaces.");
  sessionStorage.setItem("baton-key", (key = byId("key").value.trim()));
  byId("key").value = "";
  byId("key-form").hidden = true;
  poll();
});

function showPicture(url) {
  picture = url;
  byId("preview").hidden = byId("no-picture").hidden = !url;
  byId("is-chat").disabled = Boolean(url);
  if (url) {
    byId("preview").src = url;
    byId("is-chat").checked = true;
  } else {
    byId("picture").value = "";
  }
}

function takePicture(file) {
  if (!file) return showPicture(null);
  const reader = new FileReader();
  reader.onload = () => showPicture(reader.result);
  reader.readAsDataURL(file);
}

byId("picture").addEventListener("change", ({ target }) => takePicture(target.files[0]));
byId("no-picture").addEventListener("click", () => showPicture(null));
byId("prompt").addEventListener("paste", ({ clipboardData }) => {
  const file = [...clipboardData.files].find((each) => each.type.startsWith("image/"));
  if (file) takePicture(file);
});

function requestBody() {
  const prompt = byId("prompt").value, schema = byId("schema").value.trim();
  const content = picture ? [{ type: "image_url", image_url: { url: picture } }, { type: "text", text: prompt }] : prompt;
  const body = JSON.stringify({
    ...(model && { model }),
    ...(byId("is-chat").checked ? { messages: [{ role: "user", content }] } : { prompt }),
    max_tokens: byId("max-tokens").valueAsNumber,
    temperature: byId("temperature").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  });
  if (!schema) return body;
  try {
    JSON.parse(schema);
  } catch (error) {
    throw new Error(`The schema is not valid JSON: ${error.message}`);
  }
  // As it was typed: parsing would reorder numeric keys, and round large numbers.
  return `${body.slice(0, -1)},"response_format":{"type":"json_schema","json_schema":{"name":"answer","schema":${schema}}}}`;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done;) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

async function tryPrompt(signal) {
  const path = byId("is-chat").checked ? "v1/chat/completions" : "v1/completions";
  let reason = null;
  for await (const event of events(await call(path, { method: "POST", body: requestBody(), signal }))) {
    if (event.error) throw new Error(event.error.message);
    if (event.usage) return `${event.usage.completion_tokens} tokens, finish reason ${reason}, seed ${event.seed}`;
    const [choice] = event.choices;
    byId("output").append(choice.text ?? (choice.delta.reasoning_content ?? "") + (choice.delta.content ?? ""));
    reason = choice.finish_reason;
  }
  throw new Error("The stream was cut short.");
}

byId("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (trying) return trying.abort();
  trying = new AbortController();
  const verdict = byId("verdict");
  byId("output").textContent = verdict.textContent = verdict.className = "";
  byId("send").textContent = "Stop";
  try {
    verdict.textContent = await tryPrompt(trying.signal);
  } catch (error) {
    verdict.textContent = trying.signal.aborted ? "Stopped." : error.message;
    verdict.className = trying.signal.aborted ? "" : "problem";
  }
  byId("send").textContent = "Send";
  trying = null;
});

poll();
