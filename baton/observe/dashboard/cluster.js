// The workers, the totals, the events and the batch jobs.
const JOBS = 100, TIERS = ["host", "disk", "peer"], NAMED_REQUESTS = 5;
const TROUBLE = ["lost", "silent", "exited", "absent", "link", "slow_link"];  // kinds of events
let firstSeen = new Map();  // each running job's time and count, for its rate

function meter(label, part, whole) {
  const filled = element("div", "");
  filled.style.width = percent(Math.min(part, whole), whole);
  return element("div", "", element("span", "faint", label), element("div", "meter", filled));
}

const isConnected = (worker) => "pid" in worker;

function workerRow(w, role) {
  const name = element("b", "", w.name, element("span", "problem", w.state === "active" ? "" : ` ${w.state}`));
  if (!isConnected(w)) return element("div", "worker gone", name, element("span", "problem", w.problem ?? ""));
  if (role === "encoder") {
    const open = w.running_requests + w.queued_requests;
    const counts = [`${w.crops_encoded} crops encoded`, `${w.crop_cache_hits} cache hits`, `${open} open`];
    return element("div", "worker", name, ...counts.map((count) => element("span", "", count)));
  }
  const rates = `${Math.round(w.prompt_tokens_per_second)} prompt, ${Math.round(w.output_tokens_per_second)} output tokens/s`;
  return element("div", "worker", name,
    meter(`${w.running_requests} of ${w.max_batch_size} batch slots`, w.running_requests, w.max_batch_size),
    meter(`KV ${percent(w.used_blocks, w.total_blocks)}`, w.used_blocks, w.total_blocks),
    element("div", "",
      element("div", "", `${percent(w.busy, 1)} busy, ${w.queued_requests} queued`), element("div", "faint", rates)));
}

function showWorkers(workers) {
  const takers = workers.filter((w) => w.state === "active" && w.role !== "encoder");
  for (const role of ["context", "generation", "encoder"]) {
    const own = workers.filter((w) => w.role === role || (w.role === "both" && role !== "encoder"));
    const rows = own.map((w) => workerRow(w, role));
    if (role === "encoder") {
      byId("encoders").hidden = !own.length;
    } else if (!takers.length) {
      rows.push(element("span", "problem", "No worker takes requests."));
    } else if (!own.some((w) => ["active", "silent"].includes(w.state))) {
      rows.push(element("span", "faint", `None${own.length ? " takes requests" : ""}: the others run both phases.`));
    }
    byId(role).replaceChildren(...rows);
  }
}

function showTotals(status) {
  const { totals } = status, queries = totals.prefix_cache_queries, refusals = Object.entries(status.refusals);
  const rate = (name) => Math.round(status.workers.reduce((sum, worker) => sum + (worker[name] ?? 0), 0));
  const tiers = TIERS.map((tier) => [tier, totals[`${tier}_hit_tokens`]]).filter(([, hits]) => hits);
  const figures = [
    ["Open requests", status.open_prompts],
    ["Queued", status.queued_prompts],
    ["Prompt tokens/s", rate("prompt_tokens_per_second")],
    ["Output tokens/s", rate("output_tokens_per_second")],
    ["Cache hits", percent(totals.prefix_cache_hits, queries)],
    ...tiers.map(([tier, hits]) => [`From ${tier}`, percent(hits, queries)]),
    totals.cache_faults && ["Cache faults", totals.cache_faults],
    ["KV moved", `${+(totals.bytes_received / 1e6).toFixed(totals.bytes_received < 1e8 ? 1 : 0)} MB`],
    totals.draft_tokens && ["Drafts accepted", percent(totals.accepted_draft_tokens, totals.draft_tokens)],
    ["Workers lost", status.lost_workers],
    ["Failovers", status.failovers],
    ["Refusals", refusals.reduce((sum, [, count]) => sum + count, 0),
      refusals.map(([code, count]) => `${code}: ${count}`).join(", ")],
  ];
  fill(byId("totals"), figures, () => figures.filter(Boolean).map(([name, value, note]) =>
    element("div", "", element("dt", "", name), element("dd", "", value), ...(note ? [element("small", "", note)] : []))));
}

function eventParts(event) {
  const links = event.request_ids.map((id) => button("link", () => searchRequests(id), id));
  const rest = links.splice(NAMED_REQUESTS), unnamed = event.requests - event.request_ids.length;
  if (rest.length) {
    const note = element("span", "faint", unnamed > 0 ? `The filter "Moved" lists the others.` : "");
    links.push(element("details", "", element("summary", "faint", `${rest.length} more`), ...rest, note));
  }
  const kind = element("b", TROUBLE.includes(event.kind) ? "problem" : "", event.kind.replace("_", " "));
  return [element("span", "faint", clock(event.time)), kind, element("div", "", element("div", "", event.message), ...links)];
}

function showEvents(events) {
  byId("no-events").hidden = events.length > 0;
  keepRows(byId("events"), events, (event) => String(event.number), () => element("li", "event"),
    (row, event) => fill(row, [event.message, new Date().toDateString()], () => eventParts(event)));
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
