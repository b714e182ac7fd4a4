// The token view's controls. Python has drawn the answer and the panel; this moves them.
const { frames, spans, betas, full } = data;
const state = { frame: data.start, stop: data.stop, signal: data.signal, at: data.worst, pinned: false };
const find = (selector) => root.querySelector(selector);
const answer = find(".od-answer");
const tokens = [...answer.querySelectorAll(".od-token")];
const spanOf = spans.flatMap(([start, end], index) => Array(end - start).fill(index));
const count = spanOf.length;
const byWords = Boolean(frames[0].marks);
const entry = byWords ? "Word" : "Token";

// A panel, such as the playground, owns β and replaces its view at every change. Each view takes over from the last.
if (data.panel) {
  const last = (globalThis.odPanels ??= {})[data.panel];
  globalThis.odPanels[data.panel] = Object.assign(state, { text: answer.textContent });
  if (last) Object.assign(state, { signal: last.signal, focus: last.focus });
  if (last?.text === state.text) Object.assign(state, { at: Math.min(last.at, count - 1), pinned: last.pinned });
  const nameOf = (control) => control.getAttribute("aria-label") ?? control.textContent;
  root.addEventListener("focusin", (event) => (state.focus = nameOf(event.target)));
  root.addEventListener("focusout", () => queueMicrotask(() => root.isConnected && (state.focus = null)));
  requestAnimationFrame(() => {
    const control = [...root.querySelectorAll("button, input, [tabindex]")].find((each) => nameOf(each) === state.focus);
    if (document.activeElement?.contains(root)) control?.focus({ preventScroll: true }); // unless it went elsewhere
  });
}

const signed = (value) => (value < -0.005 ? "−" : value >= 0.005 ? "+" : "") + Math.abs(value).toFixed(2);
const percent = (chance) => (chance < 0.001 ? "<0.1%" : (100 * chance).toFixed(chance < 0.0995 ? 1 : 0) + "%");
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const spelled = (text) => el("bdi", {}, ...text.split(/(␣+)/).map((part, n) => (n % 2 ? el("span", {}, part) : part)));

// What the chosen method sees: a value per token, the value that gets full colour, and a sentence about it.
function reading() {
  const frame = frames[state.frame];
  const beta = betas[state.stop];
  if (state.signal === "divergence") {
    const name = { 0: "Forward KL", 0.5: "Jensen–Shannon", 1: "Reverse KL" }[beta] ?? "Mixed divergence";
    const values = frame.byBeta[state.stop];
    const scaled = beta % 1 ? ", divided by β(1−β) to keep one scale" : "";
    const text = `${name} over the whole vocabulary${scaled}. Mean: ${mean(values).toFixed(2)} nats a token.`;
    return { values, limit: full, unit: " nats", text };
  }
  if (state.signal === "advantage") {
    const what = byWords
      ? "Each word shows the student's tokens, the teacher's under them, and its mark"
      : "Only the written token counts";
    const text = `${what}: the teacher's log-probability minus the student's. Orange is pushed down, blue up.`;
    return { values: frame.advantage, limit: full, unit: " nats", text };
  }
  const given = frame.reward !== null;
  const reward = given ? frame.reward : mean(frame.advantage);
  const source = given ? "its reward" : "here the mean advantage, as no reward was given";
  const text = `RL gets one number for the answer (${source}), and every token takes it, right or wrong.`;
  return { values: Array(count).fill(reward), limit: given ? rewardLimit : full, unit: given ? "" : " nats", text };
}
const rewardLimit = Math.max(1, ...frames.map((frame) => Math.abs(frame.reward ?? 0)));

function colour(value, limit) {
  const hue = state.signal === "divergence" || value < 0 ? "heat" : "cool";
  return `color-mix(in srgb, var(--od-${hue}) ${Math.min(100, (100 * Math.abs(value)) / limit).toFixed(1)}%, transparent)`;
}

function slider(label, last, value, onMove) {
  const oninput = (event) => onMove(Number(event.target.value));
  return el("input", { type: "range", min: 0, max: last, value, "aria-label": label, oninput });
}

const set = (key) => (value) => {
  state[key] = value;
  paint();
};
const signals = { divergence: "Divergence", advantage: "Advantage", reward: "RL reward" };
const betaInput = slider("β", betas.length - 1, state.stop, set("stop"));
const betaOutput = el("output", { class: "od-number" });
const meaning = el("div", { class: "od-meaning od-note" });
const needle = el("i");
const ramp = el("div", { class: "od-ramp" }, needle);
const ticks = el("div", { class: "od-ticks od-number" });
find(".od-key").replaceWith(
  byWords ? "" : el("div", { class: "od-controls" },
    switcher("What the colours show", signals, state.signal, set("signal")),
    data.panel ? "" : el("label", { class: "od-beta" }, "β", betaInput, betaOutput)),
  el("div", { class: "od-legend" }, meaning, el("div", { class: "od-scale" }, ramp, ticks)),
);

const longest = Math.max(...frames.map((frame) => frame.label.length));
const frameOutput = el("output", { style: `width:${Math.max(10, longest + 1)}ch` }); // or the slider would shift
const frameInput = slider("Step", frames.length - 1, state.frame, set("frame"));
const writes = el("span", { class: "od-text od-writes", dir: "auto" });
if (frames.length > 1) {
  const labels = { ...frames.map((frame) => frame.label) };
  const control = frames.length > 3
    ? el("label", {}, frameOutput, frameInput)
    : switcher("Compare", labels, String(state.frame), (index) => set("frame")(Number(index)));
  find(".od-line").before(el("div", { class: "od-controls od-frames" }, control));
  find(".od-still").remove();
}
if (data.writes) {
  answer.parentElement.after(el("div", { class: "od-line" }, el("b", { class: "od-label" }, "Writes now"), writes));
}

const stepper = (text, label, by) =>
  el("button", { type: "button", "aria-label": label, onclick: () => pin(state.at + by) }, text);
const pinButton = el("button", { type: "button", class: "od-pin", "aria-label": `Pin this ${entry.toLowerCase()}`, onclick: togglePin },
  svg("svg", { viewBox: "0 0 12 16", "aria-hidden": true }, svg("path", { d: "M3 1.5h6l-1 1v4l3 3H1l3-3v-4zM6 9.5V15" })), el("span"));
find(".od-heading").append(pinButton, stepper("‹", `Previous ${entry.toLowerCase()}`, -1), stepper("›", `Next ${entry.toLowerCase()}`, 1));
find(".od-heading").setAttribute("aria-live", "polite");
const table = find("tbody");
const blankRow = table.rows[0].cloneNode(true);

function paint() {
  const { values, limit, unit, text } = reading();
  const frame = frames[state.frame];
  tokens.forEach((token, index) => {
    const value = values.slice(...spans[index]).reduce((a, b) => (Math.abs(b) > Math.abs(a) ? b : a));
    token.style.backgroundColor = colour(value, limit);
    token.dataset.strong = Math.abs(value) > limit / 4;
    if (byWords) token.lastChild.textContent = frame.marks[index];
  });
  const oneSided = state.signal === "divergence";
  const marks = oneSided ? ["0", `${limit / 2}`, `${limit}+${unit}`] : [`−${limit}`, "0", `+${limit}${unit}`];
  ticks.replaceChildren(...marks.map((mark) => el("span", {}, mark)));
  const colours = (oneSided ? [0, limit] : [-limit, 0, limit]).map((value) => colour(value, limit));
  ramp.style.background = `linear-gradient(to right, ${colours})`;
  meaning.textContent = text + (state.frame ? ` Thin bars: ${frames[0].label}.` : "");
  betaInput.disabled = !oneSided;
  betaOutput.textContent = betas[state.stop];
  betaInput.setAttribute("aria-valuetext", betas[state.stop]);
  frameOutput.textContent = frame.label;
  frameInput.setAttribute("aria-valuetext", frame.label);
  writes.textContent = data.writes?.[state.frame] ?? "";
  find(".od-teacher-note")?.replaceChildren(frame.note ?? "none");
  select(state.at);
}

function drawRows(rows, firstRows) {
  while (table.rows.length > rows.length) table.deleteRow(0);
  while (table.rows.length < rows.length) table.prepend(blankRow.cloneNode(true));
  rows.forEach(([label, teacher, student, written], index) => {
    const [left, head, right] = table.rows[index].cells;
    head.replaceChildren(spelled(label), written ? el("b", { class: "od-written" }, " written") : "");
    head.title = label;
    const first = index < rows.length - 1 && firstRows.find((row) => row[0] === label);
    [teacher, student].forEach((chance, column) => {
      const track = [left, right][column].firstChild;
      const was = first ? first[column + 1] : chance;
      const moved = Math.abs(was - chance) >= 0.005;
      track.querySelector(".od-bar").style.width = `${100 * chance}%`;
      track.querySelector(".od-number").textContent = percent(chance);
      track.querySelector(".od-was")?.remove();
      if (moved) track.append(el("i", { class: "od-was", style: `width:${100 * was}%` }));
      track.title = moved ? `${frames[0].label}: ${percent(was)}` : "";
    });
  });
}

function select(at, reveal = false) {
  tokens[spanOf[state.at]].setAttribute("aria-selected", false);
  state.at = at = clamp(at, 0, count - 1);
  const token = tokens[spanOf[at]];
  token.setAttribute("aria-selected", true);
  answer.classList.toggle("od-pinned", state.pinned);
  pinButton.setAttribute("aria-pressed", state.pinned);
  pinButton.lastChild.textContent = state.pinned ? "Pinned" : "Pin";
  const { values, limit, unit } = reading();
  const rows = frames[state.frame].rows[at];
  const [start, end] = spans[spanOf[at]];
  const bold = (text) => el("b", {}, spelled(text));
  const written = end - start > 1
    ? [`part ${at - start + 1} of ${end - start} of `, bold(token.textContent)]
    : [bold(rows.find((row) => row[3])[0])];
  find(".od-where").replaceChildren(`${entry} ${at + 1}: `, ...written);
  const oneSided = state.signal === "divergence";
  const value = (oneSided ? values[at].toFixed(2) : signed(values[at])) + unit;
  find(".od-value").textContent = frames[state.frame].marks?.[at] === "no mark" ? "no mark" : value;
  needle.style.left = `${100 * clamp(oneSided ? values[at] / limit : (values[at] / limit + 1) / 2, 0, 1)}%`;
  drawRows(rows, frames[0].rows[at]);
  // Scroll the answer, never the page.
  const hidden = token.offsetTop < answer.scrollTop || token.offsetTop + 30 > answer.scrollTop + answer.clientHeight;
  if (reveal && hidden) answer.scrollTop = token.offsetTop - answer.clientHeight / 2;
}

// The pointer only passes over tokens. One that is chosen on purpose is pinned, and stays while the pointer moves on.
function pin(at, pinned = true) {
  state.pinned = pinned;
  select(at, true);
}
function togglePin() {
  pin(state.at, !state.pinned);
}

// The token one line up or down that lies nearest to the chosen one.
function onNextLine(direction) {
  const boxes = tokens.map((token) => token.getClientRects()[0] ?? token.getBoundingClientRect());
  const from = boxes[spanOf[state.at]];
  const distances = boxes.map((box) => {
    const lines = Math.round((direction * (box.bottom - from.bottom)) / 30);
    return lines < 1 ? Infinity : 1e4 * lines + Math.abs(box.left - from.left);
  });
  const nearest = Math.min(...distances);
  return nearest === Infinity ? state.at : spans[distances.indexOf(nearest)][0];
}

// The position under the pointer. Of several tokens that make one character, it is the one with the largest value.
function under(event) {
  const index = tokens.indexOf(event.target.closest(".od-token") ?? event.target.closest(".od-gap")?.nextSibling);
  if (index < 0) return null;
  if (index === spanOf[state.at]) return state.at;
  const sizes = reading().values.slice(...spans[index]).map(Math.abs);
  return spans[index][0] + sizes.indexOf(Math.max(...sizes));
}

function onmousemove(event) {
  const at = state.pinned ? null : under(event);
  if (at !== null && at !== state.at) select(at);
}

function onclick(event) {
  const at = under(event);
  if (at === null) return;
  state.pinned = !state.pinned || at !== state.at;
  select(at);
}

function onkeydown(event) {
  const forward = answer.matches(":dir(rtl)") ? -1 : 1;
  const moves = {
    ArrowLeft: () => state.at - forward,
    ArrowRight: () => state.at + forward,
    ArrowUp: () => onNextLine(-1),
    ArrowDown: () => onNextLine(1),
    Home: () => 0,
    End: () => count - 1,
  };
  if (event.altKey || event.metaKey) return;
  if (moves[event.key]) pin(moves[event.key]());
  else if (["Enter", " "].includes(event.key) && !event.shiftKey && !event.ctrlKey) togglePin();
  else if (event.key === "Escape" && state.pinned) togglePin();
  else return;
  event.preventDefault();
  event.stopPropagation();
}

const help = "The answer. Arrow keys move between its tokens, Enter pins one and Escape unpins it.";
fill(answer, { tabindex: 0, role: "listbox", "aria-label": help, onmousemove, onclick, onkeydown }, []);
for (const token of tokens) token.setAttribute("role", "option");
find(".od-models").prepend(`Hover or use the arrow keys. A click or tap pins a ${entry.toLowerCase()}, and a second unpins it. `);
paint();
requestAnimationFrame(() => select(state.at, true));
