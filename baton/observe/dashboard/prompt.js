// The box in which to try a prompt.
const PLACE = { type: "string", maxLength: 40 };
const EXAMPLE = { type: "object", required: ["city", "country"], properties: { city: PLACE, country: PLACE } };
let trying = null;
let picture = null;  // as a data: URL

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

// Follows the answer's end, unless the user has scrolled up to read.
function showOutput(text) {
  const output = byId("output"), follows = output.scrollHeight - output.scrollTop - output.clientHeight < 24;
  output.append(text);
  if (follows) output.scrollTop = output.scrollHeight;
}

async function tryPrompt(signal) {
  const path = byId("is-chat").checked ? "v1/chat/completions" : "v1/completions";
  let reason = null;
  for await (const event of events(await call(path, { method: "POST", body: requestBody(), signal }))) {
    if (event.error) throw new Error(event.error.message);
    if (event.usage) return `${event.usage.completion_tokens} tokens, finish reason ${reason}, seed ${event.seed}`;
    const [choice] = event.choices;
    showOutput(choice.text ?? (choice.delta.reasoning_content ?? "") + (choice.delta.content ?? ""));
    reason = choice.finish_reason;
  }
  throw new Error("The stream was cut short.");
}

function showTrying(controller) {
  trying = controller;
  byId("send").ariaDisabled = Boolean(trying);  // a disabled button would lose the keyboard's focus
  byId("stop").ariaDisabled = !trying;
}

byId("example").addEventListener("click", () => (byId("schema").value = JSON.stringify(EXAMPLE)));
byId("stop").addEventListener("click", () => trying?.abort());
byId("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (trying) return;
  showTrying(new AbortController());
  const verdict = byId("verdict");
  byId("output").textContent = verdict.textContent = verdict.className = "";
  try {
    verdict.textContent = await tryPrompt(trying.signal);
  } catch (error) {
    verdict.textContent = trying.signal.aborted ? "Stopped." : error.message;
    verdict.className = trying.signal.aborted ? "" : "problem";
  }
  showTrying(null);
});
