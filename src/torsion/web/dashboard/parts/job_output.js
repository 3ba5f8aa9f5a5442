// The card that follows the output of a job or an element.

import { send } from "../api.js";
import { h } from "../dom.js";
import { Terminal, stretchesOf } from "./terminal.js";
import { buttonGroup, card, remark, withInlineCode } from "./widgets.js";

// How much of the end of a job's output is read.
const TAIL_BYTES = 1_000_000;
// A job may write faster than it can be read, so each refresh makes only so many more requests.
const MAX_READS = 6;
const STREAMS = [
  ["output", "Output"],
  ["error", "Error"],
];

// `path` is the job's path in the REST API.
export function jobOutput(app, path) {
  let tails; // By stream.
  let startCount;
  let streamAtEnd; // The stream to show once the job has ended, unless the user has chosen one.

  async function load({ job, joins_streams }, isCurrent) {
    // A job that has started again writes new files.
    if (job.starts !== startCount) {
      startCount = job.starts;
      tails = { output: newTail(), error: newTail() };
      streamAtEnd = undefined;
    }
    if (job.user !== app.identity.user || !job.starts) return;
    const isComplete = job.state === "complete";
    // Reading a running job's file costs its node a process, so only one stream is followed.
    const streams = isComplete && !joins_streams ? ["output", "error"] : [shownStream()];
    await Promise.all(streams.map((stream) => readMore(stream, isComplete, isCurrent)));
    if (!isCurrent()) return;
    if (isComplete) streamAtEnd ??= mostTellingStream(job);
  }

  // The error tells more if the job failed or wrote nothing else, but no selection is taken away.
  function mostTellingStream(job) {
    if (tails.error.terminal.isEmpty || !getSelection().isCollapsed) return "output";
    return job.outcome === "failed" || tails.output.terminal.isEmpty ? "error" : "output";
  }

  function shownStream() {
    const chosen = app.query.get("stream");
    return Object.hasOwn(tails, chosen) ? chosen : (streamAtEnd ?? "output");
  }

  async function readMore(stream, jobIsComplete, isCurrent, readsLeft = MAX_READS) {
    const tail = tails[stream];
    if (tail.isComplete) return;
    let response, chunk;
    try {
      response = await send("GET", `${path}/output`, { query: { stream, offset: tail.offset } });
      chunk = await response.arrayBuffer();
    } catch (error) {
      tail.error = error.message;
      return;
    }
    if (!isCurrent()) return;
    const fileSize = Number(response.headers.get("Output-Size"));
    const isFarBehind = fileSize - tail.offset > TAIL_BYTES + chunk.byteLength;
    const fileHasShrunk = fileSize > 0 && fileSize < tail.offset;
    if (isFarBehind || fileHasShrunk) {
      tails[stream] = newTail(Math.max(0, fileSize - TAIL_BYTES));
      if (readsLeft > 0) await readMore(stream, jobIsComplete, isCurrent, readsLeft - 1);
      return;
    }
    tail.terminal.write(tail.decoder.decode(chunk, { stream: true }));
    tail.error = "";
    tail.offset += chunk.byteLength;
    tail.isComplete = jobIsComplete && tail.offset >= fileSize;
    if (tail.offset < fileSize && readsLeft > 0)
      await readMore(stream, jobIsComplete, isCurrent, readsLeft - 1);
  }

  function view({ job, joins_streams }) {
    if (job.user !== app.identity.user) {
      return card("Output", null, remark("Only the job's owner may read its output and script."));
    }
    if (!job.starts) return card("Output", null, remark("The job has not run."));
    const stream = shownStream();
    const { terminal } = tails[stream];
    const choose = (chosen) => app.setQuery({ stream: chosen }, { replace: true });
    return card(
      "Output",
      !joins_streams && buttonGroup(STREAMS, stream, choose),
      remark(withInlineCode(describeTail(tails[stream]))),
      !terminal.isEmpty &&
        h(".output", { key: stream, tabindex: 0 }, h("pre", {}, terminal.lines.map(lineElement))),
    );
  }

  return { load, view };
}

// Returns the state of reading one stream, from the given offset on.
function newTail(offset = 0) {
  return {
    offset, // Where in the file the next read starts.
    terminal: new Terminal(),
    decoder: new TextDecoder(),
    lacksStart: offset > 0,
    isComplete: false, // The job has ended, and its file has been read to the end.
    error: "",
  };
}

function describeTail(tail) {
  if (tail.error) return tail.error;
  if (tail.lacksStart || tail.terminal.hasDroppedLines) {
    return "This is the end of the output; `torsion logs` prints all of it.";
  }
  if (!tail.terminal.isEmpty) return "";
  return tail.isComplete
    ? "The job wrote nothing here."
    : "The job has written nothing here so far.";
}

function lineElement(line) {
  const stretches = stretchesOf(line).map(({ style, text }) => h("span", { style }, text));
  return h("span", { key: line.number }, stretches, "\n");
}
