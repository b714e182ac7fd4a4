// The β explorer's controls. Python drew a scene for each mode; this refits the student and redraws them in place.
const find = (selector, parent = root) => parent.querySelector(selector);
const signed = (value) => value.toFixed(2).replace(/^-(0\.00)$/, "$1").replace("-", "−");
const percent = (logp) => `${Math.round(100 * Math.exp(logp))}%`;
const peakHeight = (deviation) => 1 / (deviation * Math.sqrt(2 * Math.PI));
const calm = matchMedia("(prefers-reduced-motion: reduce)");

let state = structuredClone(data);
let teacher, best, student, drawn, animation;
let byHand = false; // whether the reader put the student where it is
const scene = () => find(`.od-scene[data-mode="${state.mode}"]`);
const leftOf = (x) => (100 * (x - teacher.shown[0])) / (teacher.shown[1] - teacher.shown[0]);
const xAt = (left) => teacher.shown[0] + (left / 100) * (teacher.shown[1] - teacher.shown[0]);
const spacing = () => teacher.points[1] - teacher.points[0];
const bell = ({ mean, deviation }, x) => Math.exp(-0.5 * ((x - mean) / deviation) ** 2);
const bellTop = (student) => 1 / (spacing() * sum(teacher.points.map((x) => bell(student, x))));

// A handle stands on a peak: `at` gives its place on the axis and its height, and `move` takes new ones.
const teacherHandle = (index) => ({
  kind: "teacher",
  label: `The teacher's ${["first", "second"][index]} peak. Arrow keys move it and change its weight.`,
  at() {
    const [mean, deviation] = teacher.peaks[index];
    return [mean, state.mode === "token" ? Math.exp(teacher.logp[mean]) : state.bumps[index][0] * peakHeight(deviation)];
  },
  move(x, height) {
    if (state.mode === "token") {
      const [own, other] = index ? ["sure", "yes"] : ["yes", "sure"];
      state[own] = clip(Math.round(100 * height) / 100, 0.02, 0.96);
      state[other] = Math.min(state[other], 0.98 - state[own]);
    } else {
      const [own, other] = [state.bumps[index], state.bumps[1 - index]];
      own[0] = clip(Math.round((100 * height) / peakHeight(own[2])) / 100, 0.05, 0.95);
      own[1] = clip(x, -5, 5);
      other[0] = 1 - own[0];
    }
    refit();
  },
});
const studentHandle = {
  kind: "student",
  label: "The student. Arrow keys move it and change its width.",
  at: () => [drawn.mean, Math.min(bellTop(drawn), teacher.ceiling)],
  move(x, height) {
    const mean = clip(x, ...teacher.shown);
    let [narrow, wide] = teacher.deviations; // the wider the bell the lower its top, so halve the range until it fits
    while (wide - narrow > 1e-6) {
      const deviation = (narrow + wide) / 2;
      if (bellTop({ mean, deviation }) > Math.min(height, teacher.ceiling)) narrow = deviation;
      else wide = deviation;
    }
    byHand = true;
    show({ mean, deviation: wide }, { glide: false });
  },
};
const bellCurve = svg("path", { class: "od-bell" }); // over the bars, to show what ties them together
const handles = [teacherHandle(0), teacherHandle(1), studentHandle];

for (const handle of handles) {
  let grip; // where the handle was, and where the pointer took hold of it
  handle.node = el("div", {
    class: `od-handle od-${handle.kind}`, tabindex: 0, role: "application", "aria-label": handle.label,
    onpointerdown(event) {
      handle.node.setPointerCapture(event.pointerId);
      grip = [...handle.at(), event.clientX, event.clientY];
    },
    onpointermove(event) {
      if (!handle.node.hasPointerCapture(event.pointerId)) return;
      const [x, height, fromX, fromY] = grip;
      const box = handle.node.parentElement.getBoundingClientRect();
      const left = leftOf(x) + (100 * (event.clientX - fromX)) / box.width;
      handle.move(xAt(left), height + (teacher.ceiling * (fromY - event.clientY)) / box.height);
    },
    onkeydown(event) {
      const [right, up] = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] }[event.key] ?? [];
      if (right === undefined) return;
      event.preventDefault();
      const [x, height] = handle.at();
      handle.move(x + 0.25 * right, height + 0.04 * up);
    },
  }, el("span"));
}

function outline(heights) {
  const corners = Array.from(teacher.points, (x, index) => [leftOf(x), (100 * (1 - heights[index])).toFixed(2)]);
  if (state.mode === "token") return corners.map(([x, y]) => `M${x - 5} 100V${y}h10V100`).join("");
  return `M0 100${corners.filter(([x]) => x > -0.01 && x < 100.01).map(([x, y]) => `L${x.toFixed(2)} ${y}`).join("")}L100 100`;
}

function draw() {
  const logp = { teacher: teacher.logp, student: bump(teacher.points, drawn.mean, drawn.deviation) };
  const shape = (kind, heights) => find(`.od-${kind}-shape`, scene()).setAttribute("d", outline(heights));
  for (const who of ["teacher", "student"]) {
    shape(who, logp[who].map((value) => Math.exp(value) / spacing() / teacher.ceiling));
    scene().querySelectorAll(`.od-axis .od-${who}`).forEach((cell, index) => (cell.textContent = percent(logp[who][index])));
  }
  for (const [kind, beta] of Object.entries({ forward: 0, chosen: state.beta, reverse: 1 })) {
    const paid = penalty(logp.teacher, logp.student, beta);
    shape(kind, paid.map((share) => share / (Math.abs(share) + data.halfHeight * spacing())));
    find(`[data-strip="${kind}"] .od-number b`, scene()).textContent = signed(sum(paid));
  }
  if (state.mode === "token") {
    const top = bellTop(drawn) / teacher.ceiling;
    const curve = Array.from({ length: 201 }, (_, index) => `${index / 2} ${100 * (1 - top * bell(drawn, xAt(index / 2)))}`);
    bellCurve.setAttribute("d", `M${curve.join("L")}`);
  }
  handles.forEach(({ at, node, kind }, index) => {
    const [x, height] = at();
    node.style.cssText = `left: ${leftOf(x)}%; top: ${100 * (1 - height / teacher.ceiling)}%`;
    if (kind === "teacher") node.firstChild.textContent = state.mode === "bumps" ? `${Math.round(100 * state.bumps[index][0])}%` : "";
  });
}

// What kind of student this is, and the shares of its probability that say so, for anything that the reader can make.
function habit(student) {
  const shares = bump(teacher.points, student.mean, student.deviation).map(Math.exp);
  return (state.mode === "token" ? habitOnWords : habitOnBumps)(student, shares);
}
const [MOST, LITTLE] = [0.75, 0.1];
const onPlace = (share, place) => `${percent(Math.log(share))} on ${place}`;

function habitOnWords(_, shares) {
  const [top, peaks] = [shares.indexOf(Math.max(...shares)), teacher.peaks.map(([index]) => index)];
  const word = (index) => `“${data.words[index]}”`;
  const puts = [...new Set([top, ...peaks])].map((index) => onPlace(shares[index], word(index)));
  if (shares[top] >= MOST) return { name: `commits to ${word(top)}`, puts };
  return { name: peaks.every((index) => shares[index] >= LITTLE) ? "spreads over both peaks" : `leans to ${word(top)}`, puts };
}

// A bump reaches two deviations from its mean. A point that both of the teacher's reach belongs to the nearer.
function habitOnBumps({ mean, deviation }, shares) {
  const peaks = [...teacher.peaks].sort(([a], [b]) => a - b);
  const [[first, firstWidth], [second, secondWidth]] = peaks;
  const reached = (x) => Math.abs(x - mean) < 2 * deviation;
  const on = [0, 0];
  teacher.points.forEach((x, index) => {
    const distances = peaks.map(([peak, width]) => Math.abs(x - peak) / width);
    if (Math.min(...distances) < 2) on[Number(distances[1] < distances[0])] += shares[index];
  });
  if (second - first < firstWidth + secondWidth) {
    const covered = sum(teacher.points.map((x, index) => reached(x) * Math.exp(teacher.logp[index])));
    const verb = covered >= MOST ? "covers" : sum(on) >= LITTLE ? "reaches part of" : "misses";
    return { name: `${verb} the teacher's merged bumps`, puts: [onPlace(sum(on), "them")] };
  }
  const [places, top] = [["the left bump", "the right bump"], Number(on[1] > on[0])];
  const puts = on.map((share, side) => onPlace(share, places[side]));
  if (on[top] >= MOST) return { name: `commits to ${places[top]}`, puts };
  if (reached(first) && reached(second)) return { name: "spreads over both peaks", puts };
  if (on[top] < LITTLE) return { name: "misses both peaks", puts };
  return { name: on[1 - top] >= on[top] / 2 && first < mean && mean < second ? "sits between the peaks" : `leans to ${places[top]}`, puts };
}

function describe() {
  const loss = sum(penalty(teacher.logp, bump(teacher.points, student.mean, student.deviation), state.beta));
  const worse = loss > best[0].loss + 0.005;
  const { name, puts } = habit(student);
  const rival = worse ? best[0] : best.slice(1).find((fit) => habit(fit).name !== name);
  const subject = byHand ? "Your student" : worse ? "Stuck in a valley: the student" : "The best student";
  const shape = state.mode === "bumps" ? ` (mean ${signed(student.mean)}, deviation ${signed(student.deviation)})` : "";
  const other = rival ? ` ${worse ? "The best one" : "The runner-up"} ${habit(rival).name} and pays ${signed(rival.loss)}.` : "";
  find(".od-verdict").replaceChildren(
    `${subject} `, el("b", {}, name), `${shape} and pays ${signed(loss)}\u00a0nats.`,
    el("span", { class: "od-note" }, ` It puts ${new Intl.ListFormat("en-GB").format(puts)}.${other}`),
  );
  buttons.descend.disabled = !byHand;
  buttons.best.disabled = !byHand && !worse;
  root.dataset.student = JSON.stringify({ ...student, loss });
}

// The words change at once. The picture glides, so that the eye can follow a jump from one valley to another.
function show(target, { glide }) {
  student = target;
  describe();
  cancelAnimationFrame(animation);
  const [from, start] = [drawn, performance.now()];
  (function frame() {
    const remaining = glide && !calm.matches ? Math.max(0, 1 - (performance.now() - start + 16) / 400) ** 3 : 0;
    drawn = !remaining ? target : {
      mean: target.mean + remaining * (from.mean - target.mean),
      deviation: target.deviation * (from.deviation / target.deviation) ** remaining,
    };
    draw();
    if (remaining) animation = requestAnimationFrame(frame);
  })();
}

function refit({ glide = true } = {}) {
  teacher = state.mode === "token" ? oneToken(state.yes, state.sure) : twoBumps(state.bumps);
  best = valleys(teacher, state.beta);
  byHand = false;
  slider.value = state.beta;
  readout.textContent = state.beta.toFixed(2);
  show(best[0], { glide });
}

function enter(mode) {
  state.mode = mode;
  for (const each of root.querySelectorAll(".od-scene")) each.style.display = each.dataset.mode === mode ? "block" : "none";
  find(".od-stage", scene()).append(...handles.map(({ node }) => node));
  find(".od-axis", scene()).after(find(".od-legend"), find(".od-verdict")); // the plot stays next to its slider
  hint.textContent = `Drag the dots to change the teacher's ${mode === "token" ? "choices" : "bumps"} or to move the student.`;
  refit({ glide: false });
}

// A rule through the plot and the strips, to line a penalty up with its cause.
const rule = el("div", { class: "od-guide", hidden: "" });
for (const each of root.querySelectorAll(".od-scene")) {
  each.addEventListener("pointerleave", () => (rule.hidden = true));
  each.addEventListener("pointermove", (event) => {
    const box = each.getBoundingClientRect();
    const x = xAt(clip((100 * (event.clientX - box.left)) / box.width, 0.1, 99.9));
    rule.hidden = event.pointerType !== "mouse" || event.buttons > 0;
    rule.style.left = `${leftOf(state.mode === "token" ? Math.round(x) : x)}%`;
    if (rule.parentElement !== each) each.prepend(rule);
  });
}

function setBeta(beta) {
  state.beta = beta;
  refit();
}
const button = (text, onclick) => el("button", { type: "button", onclick }, text);
const slider = el("input", { type: "range", min: 0, max: 1, step: 0.01, "aria-label": "β", oninput: () => setBeta(+slider.value) });
const readout = el("b", { class: "od-number" });
const hint = el("span", { class: "od-note od-hint" });
const buttons = {
  descend: button("Train from here", () => {
    byHand = false;
    show(descend(teacher, student.mean, student.deviation, state.beta), { glide: true });
  }),
  best: button("Best fit", () => refit()),
  reset: button("Reset", () => {
    state = { ...structuredClone(data), mode: state.mode };
    refit();
  }),
};
const stops = [["forward KL", 0], ["Jensen–Shannon", 0.5], ["reverse KL", 1]].map(([name, beta]) => button(name, () => setBeta(beta)));

find(".od-top").append(switcher("Teacher", { bumps: "Two bumps", token: "One token" }, state.mode, enter));
find(".od-top").after(el("div", { class: "od-beta" }, el("span", {}, "β = ", readout), slider, el("div", { class: "od-stops" }, ...stops)));
find(".od-verdict").setAttribute("aria-live", "polite");
find('[data-mode="token"] .od-stage svg').append(bellCurve);
find(".od-legend").append(hint);
find(":scope > p.od-note").before(el("div", { class: "od-controls" }, ...Object.values(buttons)));
enter(state.mode);
