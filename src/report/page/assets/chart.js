// The stack's depth over the run.

const depths = steps.bytes;
const peakStep = depths.reduce((best, depth, step) => (depth > depths[best] ? step : best), 0);
const percentAt = (step) => (100 * (step + 0.5)) / depths.length;

// An outline in which each column keeps its deepest step, so that no peak is lost.
function outline(values, heightOf) {
  const columns = Math.min(values.length, 1000);
  let path = "M0 100";
  for (let column = 0; column < columns; column++) {
    const [start, end] = [column, column + 1].map((edge) => Math.floor((edge * values.length) / columns));
    const height = heightOf(Math.max(...values.slice(start, end)));
    path += `V${(100 - height).toFixed(1)}H${((1000 * (column + 1)) / columns).toFixed(1)}`;
  }
  return `${path}V100`;
}

function drawChart() {
  // One call to `printf` would flatten all else, so a library's share is cut off at the top.
  const own = depths.map((depth, step) => depth - steps.library[step]);
  const [least, most] = [Math.min, Math.max].map((pick) => own.reduce((one, other) => pick(one, other)));
  // So would all that lies above a window deep in a recursion.
  const floor = least > most / 2 ? least : 0;
  const span = Math.min(depths[peakStep] - floor, 1.4 * (most - floor));
  const heightOf = (depth) => 68 * Math.min(1, (depth - floor) / Math.max(span, 1));
  byId("depth-floor").textContent = floor ? `· the chart starts at ${count(floor)} B` : "";
  byId("depth").setAttribute("d", outline(own, heightOf));
  byId("library-depth").setAttribute("d", outline(depths, heightOf));
  byId("seek").max = lastStep;
  byId("crash-mark").hidden = !run.crashed;

  const [mark, at] = [byId("peak-mark"), percentAt(peakStep)];
  const label = `peak ${count(depths[peakStep])} B${steps.library[peakStep] ? ", in a library" : ""}`;
  mark.textContent = at < 50 ? `▾ ${label}` : `${label} ▾`;
  mark.style[at < 50 ? "left" : "right"] = `calc(${Math.min(at, 100 - at)}% - 0.6rem)`;
}

function showPosition(step) {
  byId("seek").value = step;
  byId("cursor").style.left = `${percentAt(step)}%`;
  byId("position").textContent = `step ${count(step)} of ${count(lastStep)}`;
  const library = steps.library[step] ? `, ${count(steps.library[step])} B of them in a library (dashed)` : "";
  byId("depth-now").textContent = `${count(depths[step])} B at this step${library}`;
}

