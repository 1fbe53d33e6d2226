// The stack's table, and the arrows that follow saved frame pointers.

const [RSP, RBP] = [4, 5];

function wideRow(kind, ...content) {
  const wide = element("div", "wide", ...content);
  wide.title = wide.textContent;
  return element("div", `row ${kind}`, element("div", "pointers"), wide);
}

function slotRow(cells, base, registers, writes) {
  const [address, size, role, name, type, value, bytes, extent, writer, damage, isRedZone, link] = cells;
  const isWritten = (start, length) => writes.some(([at, more]) => at < start + length && start < at + more);
  const isInside = (index) => address <= Number(registers[index]) && Number(registers[index]) < address + size;
  const pointers = [RBP, RSP].filter(isInside).map((index) => run.registers[index]).join(" →\n");
  const pairs = bytes.match(/../g) ?? [];
  const shownBytes = pairs.map((pair, at) => {
    const isNew = extent ? isWritten(address, size) : isWritten(address + at, 1);
    return element("span", pair === ".." ? "unset" : isNew ? "new" : "", pair);
  });
  const offset = base ? `${base[0]}${address < base[1] ? "" : "+"}${address - base[1]}` : "";
  const isChanged = writer !== "" && isWritten(address, size);
  const classes = ["row slot", role, isRedZone && "red-zone", isChanged && "changed", damage && "damaged"];
  const row = element(
    "div",
    classes.filter(Boolean).join(" "),
    element("div", "pointers", pointers && `${pointers} →`),
    element("div", "address", address.toString(16)),
    element("div", "offset", offset),
    element("div", "bytes", ...shownBytes, element("span", "unset", extent)),
    element("div", "name", name, element("i", "", type && ` ${type}`)),
    element("div", `value ${writer ? "" : "unset"}`, value),
    element("div", "writer", writer.match(/^line \d+/)?.[0] ?? ""),
    damage && element("div", "damage", `⚠ ${damage}`),
  );
  row.title = [type ? `${name}: ${type}` : name, value, writer && `written by ${writer}`].filter(Boolean).join("\n");
  return Object.assign(row, { address, link, pointers });
}

function arrows(rows) {
  const middle = (row) => row.offsetTop + row.offsetHeight / 2;
  const links = rows.flatMap((row, index) => {
    if (!row.link) return [];
    const above = rows.slice(0, index);
    const caller = above.findLast((other) => other.address === row.link);
    // The frame that it leads to may be among those that are folded just above.
    const neighbour = above[above.findLastIndex((other) => other.matches(".title")) - 1];
    const isFolded = neighbour?.matches(".fold") && row.address < row.link && row.link < neighbour.end;
    const target = caller ?? (isFolded ? neighbour : null);
    if (!target) return [];
    const [from, to] = [middle(row) - 3, middle(target) + 3];
    return `M2 ${from}h7q9 0 9 -9V${to + 9}q0 -9 -9 -9h-7m5 -4l-5 4l5 4`;
  });
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  for (const link of links) svg.appendChild(document.createElementNS(svg.namespaceURI, "path")).setAttribute("d", link);
  svg.id = "arrows";
  return svg;
}

function showStack(state, writes) {
  const rows = [];
  let [base, isInRedZone] = [null, false];
  for (const row of state.rows) {
    if (row.is === "variable") {
      rows.push(wideRow("variable", row.text));
    } else if (row.is === "slot") {
      const slot = slotRow(row.cells, base, state.registers, writes);
      if (slot.matches(".red-zone") && !isInRedZone) rows.push(wideRow("boundary", `red zone, below ${run.registers[RSP]}`));
      isInRedZone = slot.matches(".red-zone");
      rows.push(slot);
    } else {
      base = row.base;
      const wide = wideRow(row.is, element("b", "", row.name), element("span", "", row.detail));
      rows.push(Object.assign(wide, { end: row.end }));
    }
  }
  const running = rows.findLast((row) => row.matches(".title"));
  running?.classList.add("running");
  byId("table").replaceChildren(...rows);
  byId("table").append(arrows(rows));

  // What just changed matters most, then the top of the stack, then the rest of the frame.
  const changed = rows.filter((row) => row.matches(".changed"));
  keepInView(byId("stack"), running ?? rows.at(-1), rows.at(-1));
  if (changed.length > 0) keepInView(byId("stack"), changed[0], changed.at(-1));
}

