// The latencies of recent requests over time, with the cluster's events marked.
const PLOTTED = 300, PLOT_HEIGHT = 140, MARKED_BEFORE_SECONDS = 60, LABEL_WIDTH = 7.5;  // of a letter
let plotted = null;

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Events come seconds apart, so a label that would cover another is left out. Trouble is labelled first.
function eventMarks(events, x, top, bottom, width) {
  const taken = [], rank = (event) => (event.kind === "lost" ? 0 : TROUBLE.includes(event.kind) ? 1 : 2);
  return events.toSorted((a, b) => rank(a) - rank(b)).map((event) => {
    const at = x(event.time), label = event.kind.replace("_", " "), size = LABEL_WIDTH * label.length;
    const start = Math.min(at - size / 2, width - size);
    const fits = taken.every(([first, last]) => start > last + 4 || start + size < first - 4);
    if (fits) taken.push([start, start + size]);
    return shape("g", { class: rank(event) < 2 ? "mark trouble" : "mark" },
      shape("title", {}, `${clock(event.time)}: ${event.message}`),
      shape("line", { x1: at, x2: at, y1: top - 4, y2: bottom }),
      ...(fits ? [shape("text", { x: start, y: top - 8 }, label)] : []));
  }).reverse();
}

// The picture is drawn at the size that it has on the screen, so that its text is never scaled down.
function plot(id, points, events, span) {
  const width = byId(id).clientWidth, [left, right, top, bottom] = [52, width - 6, 22, PLOT_HEIGHT - 20];
  if (!points.length && !events.length) return byId(id).replaceChildren();
  const highest = Math.max(0, ...points.map((point) => point.value)) || 1;
  const unit = 10 ** Math.floor(Math.log10(highest)), most = unit * Math.ceil(highest / unit);
  const y = (value) => bottom - ((bottom - top) * value) / most;
  const x = (time) => left + 4 + ((right - left - 8) * (time - span[0])) / (span[1] - span[0] || 1);
  const time = (moment) => new Date(1000 * moment).toLocaleTimeString();
  byId(id).replaceChildren(
    ...[0, most / 2, most].flatMap((value) => [
      shape("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
      shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, duration(value))]),
    shape("text", { x: left, y: PLOT_HEIGHT - 4 }, time(span[0])),
    shape("text", { x: right, y: PLOT_HEIGHT - 4, "text-anchor": "end" }, time(span[1])),
    ...eventMarks(events, x, top, bottom, width),
    ...points.map(({ at, value, record }) => Object.assign(
      shape("circle", { cx: x(at), cy: y(value), r: 3 }, shape("title", {}, `${record.request_id}: ${duration(value)}`)),
      { onclick: () => selectRequest(record) })));
}

function showPlots(status, records) {
  plotted = [status, records];
  const pointsOf = (field, moment) => records.filter((record) => record[field] !== null)
    .map((record) => ({ at: record.arrival_time + record[moment], value: record[field], record }));
  const firsts = pointsOf("time_to_first_token", "time_to_first_token"), gaps = pointsOf("longest_gap", "longest_gap_ended");
  const times = [...firsts, ...gaps].map((point) => point.at);
  const since = times.length ? Math.min(...times) - MARKED_BEFORE_SECONDS : 0;
  const events = status.events.filter((event) => event.kind !== "rebalanced" && event.time >= since);
  times.push(...events.map((event) => event.time));
  const span = [Math.min(...times), Math.max(...times)];
  plot("ttft", firsts, events, span);
  plot("itl", gaps, events, span);

  const sorted = firsts.map((point) => point.value).sort((a, b) => a - b), all = status.token_gaps;
  const at = (share) => duration(sorted[Math.ceil(share * sorted.length) - 1]);
  say("ttft-summary", sorted.length ? `median ${at(0.5)}, p99 ${at(0.99)}` : "no request yet");
  say("itl-summary", !all ? "no request yet" : `median ${duration(all.median)}, p99 ${duration(all.p99)}, ` +
    `longest ${duration(all.longest)} of the last ${all.count.toLocaleString()} gaps`);
}

addEventListener("resize", () => plotted && showPlots(...plotted));
