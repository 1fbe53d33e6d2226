// Moving through the run.

// How far back one move looks for what changed.
const MAX_SPAN = 1000;
const damageStep = steps.importance.findIndex((rank, step) => rank === DAMAGE && !(run.ending && step === lastStep));
const jumps = { start: 0, peak: peakStep, damage: damageStep, end: lastStep };
let [wanted, moves] = [0, 0];

// The sentence of `toldState`, which is `stepsAgo` steps before the last of `states`. A register's
// value is given only if it is still current.
function composeSentence(toldState, stepsAgo, states) {
  const { sentence, registerChange } = toldState;
  if (!registerChange) return sentence;
  const laterStates = states.slice(-stepsAgo - 1);
  const position = laterStates.findLastIndex((state) => state.registerChange);
  if (position < 0) return sentence;
  const [index, name, value] = laterStates[position].registerChange;
  if (laterStates[position].registers[index] !== states.at(-1).registers[index]) return sentence;
  if (laterStates[position] === toldState) return `${sentence.slice(0, -1)}; ${name} is now ${value}.`;
  return `${sentence} After ${count(stepsAgo)} more instruction${stepsAgo > 1 ? "s" : ""}, ${name} is now ${value}.`;
}

// Shows `step`, and as news all that has happened since the previous stop of this `unit`.
async function show(step, unit = "instruction") {
  const move = ++moves;
  wanted = step;
  document.body.ariaBusy = true;
  const { importance } = steps;
  const previousStop = stopAfter(step, unit, -1);
  let told = step;
  for (let earlier = step - 1; earlier > previousStop; earlier--) {
    if (importance[earlier] > importance[told]) told = earlier;
  }
  const since = Math.max(previousStop, step - MAX_SPAN);
  const recentSteps = Array.from({ length: step - since + 1 }, (_, at) => since + at);
  const [toldState, ...states] = await Promise.all([told, ...recentSteps].map(stateAt));
  if (move !== moves) return;

  const parts = composeSentence(toldState, step - told, states).split("`");
  byId("sentence").replaceChildren(...parts.map((part, at) => (at % 2 ? element("code", "", part) : part)));
  const isOver = step === lastStep && run.ending !== null;
  byId("ending").hidden = !isOver;
  byId("story").className = (isOver ? run.crashed : importance[told] === DAMAGE) ? "bad" : "";

  const [state, next, ran] = [states.at(-1), nextAt(step), step > 0 ? nextAt(step - 1) : null];
  // After an exit, `next` is the system call that has run.
  const hasExited = isOver && !run.crashed;
  showSource(next, ran, hasExited);
  showListing(next, ran, isOver, hasExited);
  showRegisters(state.registers, states[0].registers);
  showOutput(step);
  showStack(state, states.slice(1).flatMap((each) => each.writes));
  showPosition(step);
  for (const button of document.querySelectorAll("[data-by]")) {
    button.disabled = step === (button.dataset.by > 0 ? lastStep : 0);
  }
  document.body.ariaBusy = false;
}

const move = (unit, by) => show(stopAfter(wanted, unit, by), unit);
const jump = (name) => jumps[name] >= 0 && show(jumps[name]);

function switchTheme() {
  const root = document.documentElement.dataset;
  const isDark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = isDark ? "light" : "dark";
}

function showLinkedStep() {
  const name = location.hash.slice(1);
  const step = Object.hasOwn(jumps, name) ? jumps[name] : Math.floor(Number(name)) || 0;
  return show(Math.max(0, Math.min(lastStep, step)));
}

const keys = {
  ArrowRight: (event) => move(event.shiftKey ? "call" : "instruction", 1),
  ArrowLeft: (event) => move(event.shiftKey ? "call" : "instruction", -1),
  ArrowDown: () => move("line", 1),
  ArrowUp: () => move("line", -1),
  // A presenter's remote sends these two.
  PageDown: () => move("line", 1),
  PageUp: () => move("line", -1),
  Home: () => jump("start"),
  End: () => jump("end"),
  p: () => jump("peak"),
  d: () => jump("damage"),
  t: switchTheme,
};

addEventListener("keydown", (event) => {
  const action = keys[event.key] ?? keys[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.altKey || event.metaKey) return;
  event.preventDefault();
  action(event);
});
for (const button of document.querySelectorAll("[data-move]")) {
  button.onclick = () => move(button.dataset.move, Number(button.dataset.by));
}
for (const button of document.querySelectorAll("[data-jump]")) button.onclick = () => jump(button.dataset.jump);
byId("theme").onclick = switchTheme;
byId("seek").oninput = (event) => show(event.target.valueAsNumber);
addEventListener("hashchange", showLinkedStep);
addEventListener("resize", () => show(wanted));

byId("title").textContent = document.title;
byId("ending").textContent = run.ending;
byId("end-label").textContent = run.crashed ? "Crash" : "End";
byId("to-damage").hidden = damageStep < 0;
Object.assign(byId("notice"), { textContent: run.notice, hidden: !run.notice });
drawChart();
await showLinkedStep();
