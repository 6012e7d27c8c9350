// Shows what the worker finds. Text from the driver or the address only ever becomes textContent.
import { plot } from "./plot.js";

const query = new URLSearchParams(location.search);
const options = {
  device: query.get("device") ?? "wgpu",
  target: query.get("as") ?? undefined,
  minimal: query.has("minimal"),
  only: query.has("only") ? query.getAll("only") : [""],
  side: 1024,
  rows: 16,
};
const $ = (id) => document.getElementById(id);
const [rows, subjects] = [[], new Map()];

function fill(table, lines) {
  const body = $(table).tBodies[0];
  body.replaceChildren();
  for (const line of lines) {
    const row = body.insertRow();
    for (const cell of line) row.insertCell().textContent = cell;
  }
}

function finish(state, text) {
  document.body.dataset.state = state;
  $("status").textContent = text;
  worker.onmessage = worker.onerror = null;
  worker.terminate();
}

const show = {
  device({ name, model, kind, target }) {
    $("device").textContent = [name, model, kind, target].filter(Boolean).join(" · ");
    $("layer").textContent = `A seeded ${options.side}×${options.side} layer, times ${options.rows} rows.`;
    $("status").textContent = "Comparing schemes…";
  },
  row(row) {
    const percent = (error) => `${(100 * error).toFixed(2)}%`;
    rows.push(row);
    plot($("plot"), rows);
    fill("schemes", rows.map((it) => [
      it.scheme, it.bits_per_weight.toFixed(2), percent(it.weight_error), percent(it.output_error),
      it.quantize_ms?.toFixed(2) ?? "", it.matmul_ms.toFixed(2), it.path,
    ]));
  },
  verdict({ verdict: { name, failure, seconds }, total }) {
    const subject = name.split("/")[0];
    const [passed, failed, time] = subjects.get(subject) ?? [0, 0, 0];
    subjects.set(subject, [passed + !failure, failed + !!failure, time + seconds]);
    fill("subjects", [...subjects].map(([key, it]) => [key, it[0], it[1], it[2].toFixed(1)]));
    if (failure) $("failures").appendChild(document.createElement("li")).textContent = `${name}: ${failure}`;
    $("progress").max = total;
    $("status").textContent = `Case ${++$("progress").value} of ${total} is done: ${name}.`;
  },
  report(report) {
    const file = new Blob([JSON.stringify(report, null, 2)], { type: "application/json" });
    $("report").href = URL.createObjectURL(file);
    $("save").hidden = false;
    finish(report.failed ? "failed" : "passed", `${report.passed} cases passed, ${report.failed} failed.`);
  },
  error: (message) => finish("failed", `${$("status").textContent} Stopped: ${message}`),
};

const worker = new Worker("worker.js", { type: "module" });
worker.onmessage = ({ data }) => show[data.kind](data.value);
worker.onerror = ({ message }) => show.error(message ?? "the page's files did not load");
worker.postMessage(options);
