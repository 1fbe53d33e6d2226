// The recorded run. Step 0 is the state before the first instruction.

const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en-US");

// The program's text only ever enters the page through here, as text nodes.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

async function unpack(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  const inflated = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate-raw"));
  return new Response(inflated).json();
}

const [packedHead, ...packedBlocks] = byId("data").textContent.split("\n");
const [run, steps] = await unpack(packedHead);
const lastStep = steps.row.length - 1;
const [CALL, DAMAGE] = [3, 4];
const KEPT_BLOCKS = 4;
const blocks = new Map();

async function statesOf(block) {
  const [table, changes] = await unpack(packedBlocks[block]);
  let [rows, registers] = [[], []];
  return changes.map(([sentence, registerChange, head, between, tail, changed, writes]) => {
    rows = rows.slice(0, head).concat(between.map((row) => table[row]), rows.slice(rows.length - tail));
    registers = [...registers];
    for (const [index, value] of changed) registers[index] = value;
    return { sentence: table[sentence], registerChange, rows, registers, writes };
  });
}

async function stateAt(step) {
  const block = Math.floor(step / run.stepsPerBlock);
  const states = blocks.get(block) ?? statesOf(block);
  blocks.delete(block);
  blocks.set(block, states);
  if (blocks.size > KEPT_BLOCKS) blocks.delete(blocks.keys().next().value);
  return (await states)[step % run.stepsPerBlock];
}

// The instruction that runs after `step`.
function nextAt(step) {
  const [listing, row] = [steps.listing[step], steps.row[step]];
  const [, , file, line] = run.listings[listing].rows[row];
  return { listing, row, file, line };
}

const isStop = {
  instruction: () => true,
  call: (step) => steps.importance[step] >= CALL,
  line(step) {
    const [now, before] = [nextAt(step), nextAt(step - 1)];
    const hasMoved = now.line !== null && (now.line !== before.line || now.file !== before.file);
    return hasMoved || steps.calls[step] !== steps.calls[step - 1] || steps.importance[step] === DAMAGE;
  },
};

function stopAfter(step, unit, by) {
  do step += by;
  while (step > 0 && step < lastStep && !isStop[unit](step));
  return Math.max(0, Math.min(lastStep, step));
}

