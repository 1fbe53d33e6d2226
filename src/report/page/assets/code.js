// The source, the disassembly, the registers and the output.

// A longer text is shown a stretch at a time, so that a huge file stays quick.
const STRETCH = 400;

function keepInView(panel, first, last = first) {
  const margin = Math.min(3 * first.offsetHeight, panel.clientHeight / 4);
  const bottom = last.offsetTop + last.offsetHeight + margin;
  panel.scrollTop = Math.max(Math.min(panel.scrollTop, first.offsetTop - margin), bottom - panel.clientHeight);
}

// Shows `lines`, each a label and a text, and marks two of them by index. If `hasExited`, none is marked as next.
function showLines(panel, lines, next, ran, hasExited) {
  const start = Math.max(0, Math.floor((next < 0 ? ran : next) / STRETCH - 1) * STRETCH);
  if (panel.lines !== lines || panel.start !== start) {
    const stretch = lines.slice(start, start + 3 * STRETCH);
    panel.replaceChildren(...stretch.map(([label, text]) => element("div", "line", element("i", "", label), text)));
    Object.assign(panel, { lines, start });
  }
  for (const line of panel.querySelectorAll(".next, .ran")) line.className = "line";
  const [nextLine, ranLine] = [next, ran].map((index) => panel.children[index - start]);
  if (ranLine) ranLine.className = "line ran";
  if (nextLine && !hasExited) nextLine.className = "line next";
  if (nextLine ?? ranLine) keepInView(panel, nextLine ?? ranLine);
}

function showSource(next, ran, hasExited) {
  const shown = next.file ?? ran?.file ?? null;
  const file = run.files[shown];
  byId("file").textContent = file?.name ?? "";
  if (!file?.text) {
    const why = file ? "The file was not found, or is too large." : "This code has no source lines.";
    byId("source").lines = null;
    return byId("source").replaceChildren(element("div", "empty", why));
  }
  file.lines ??= file.text.trimEnd().split("\n").map((text, index, all) => {
    return [String(index + 1).padStart(String(all.length).length), text];
  });
  const indexOf = (place) => (place?.file === shown && place.line ? place.line - 1 : -1);
  showLines(byId("source"), file.lines, indexOf(next), indexOf(ran), hasExited);
}

function showListing(next, ran, isOver, hasExited) {
  // A run that ends inside a library is told from the call that led there.
  const shown = isOver && next.file === null && ran.file !== null ? ran : next;
  const listing = run.listings[shown.listing];
  listing.lines ??= listing.rows.map(([address, text]) => [address.toString(16), text]);
  byId("function").textContent = listing.function;
  const indexOf = (place) => (place?.listing === shown.listing ? place.row : -1);
  showLines(byId("listing"), listing.lines, indexOf(next), indexOf(ran), hasExited);
}

function showRegisters(now, before) {
  // From the order of their encoding to the usual one.
  const order = [0, 3, 1, 2, 6, 7, 5, 4, 8, 9, 10, 11, 12, 13, 14, 15].slice(0, run.registers.length);
  byId("registers").replaceChildren(...order.map((index) => {
    const [name, value] = [element("i", "", run.registers[index]), element("span", "", now[index])];
    value.title = now[index];
    return element("div", now[index] === before[index] ? "" : "changed", name, value);
  }));
}

function showOutput(step) {
  const panel = byId("output");
  const text = run.output.filter(([at]) => at <= step).map(([, piece]) => piece).join("");
  if (panel.textContent === text) return;
  panel.textContent = text;
  panel.scrollTop = panel.scrollHeight;
}

