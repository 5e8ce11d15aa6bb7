// The header, the API key, and the loop that keeps the page current.
const POLL_MS = 1000;
let lastAnswer = null;  // by the browser's clock
let routerStart = null;

// Offers any choice of models, and returns the health of each. Only the key's holder is told their names.
async function showModels() {
  const { models = {} } = await (await ask("health")).json().catch(() => ({}));
  const names = Object.keys(models), choice = byId("models");
  if (names.length && !names.includes(model)) model = names.find((name) => models[name].status === "ready") ?? names[0];
  fill(choice, [names, model], () => names.map((name) => new Option(name, name, false, name === model)));
  choice.hidden = !names.length;
  byId("model").hidden = !choice.hidden;
  return models;
}

// Trouble with any model of the port shows, whichever is chosen.
async function otherModelsProblems(models) {
  const others = Object.entries(models).filter(([name]) => name !== model);
  const states = await Promise.all(others.map(async ([name, { status }]) =>
    [name, status === "ready" ? (await read("status", { model: name })).state : status]));
  return states.filter(([, state]) => state !== "ready")
    .map(([name, state]) => `Another model, ${name}, ${state === "failed" ? "has" : "is"} ${state}.`);
}

function showState(state, sentence, problems = []) {
  say("status", state[0].toUpperCase() + state.slice(1));
  document.body.dataset.state = state;
  document.title = state === "ready" ? "Baton" : `Baton: ${state}`;
  say("limit", sentence);
  fill(byId("problems"), problems, () => problems.map((problem) => element("li", "", problem)));
}

function askForKey(problem) {
  showState("locked", "");
  say("model", "");
  byId("key-problem").textContent = problem;
  byId("main").hidden = true;
  byId("key-form").hidden = false;
  byId("key").focus();
}

async function refresh() {
  const models = await showModels(), health = models[model];
  if (["failed", "starting"].includes(health?.status)) {
    byId("main").hidden = true;
    return showState(health.status, health.cause ?? "The model is starting.");
  }
  const status = await read("status");
  if (byId("models").hidden) model = null;
  if (status.started !== routerStart) {  // another router, whose keys name other things
    for (const id of ["events", "timelines"]) byId(id).replaceChildren();
    byId("hold").checked = false;
    routerStart = status.started;
  }
  const [others, ended, jobs] = await Promise.all([
    otherModelsProblems(models),
    read("perf_metrics", { limit: PLOTTED }),
    read("v1/batches", { limit: JOBS }).catch(() => ({ data: [] })),
    listRequests(),
    followSelected()]);
  byId("main").hidden = false;
  say("model", status.model);
  showState(others.length && status.state === "ready" ? "degraded" : status.state, status.limit, [...status.problems, ...others]);
  showTotals(status);
  showWorkers(status.workers);
  showEvents(status.events);
  showJobs(jobs);
  showPlots(status, ended);
  lastAnswer = Date.now() / 1000;
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } catch (error) {
    if (error instanceof NeedsKey) return askForKey(key ? "That key is wrong." : "");
    const age = lastAnswer ? ` What is shown below is from ${clock(lastAnswer)}.` : "";
    showState("disconnected", `The router gives no status (${error.message}).${age}`);
  }
  setTimeout(poll, POLL_MS);
}

byId("models").addEventListener("change", ({ target }) => (location.search = new URLSearchParams({ model: target.value })));
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!/^[!-~]+$/.test(byId("key").value.trim())) return askForKey("A key is ASCII, with no spaces.");
  sessionStorage.setItem("baton-key", (key = byId("key").value.trim()));
  byId("key").value = "";
  byId("key-form").hidden = true;
  poll();
});

poll();
