// Turning a job's output into lines of coloured text, as a terminal would show it.
//
// It follows carriage returns, colours, and the few movements with which progress bars redraw
// themselves. Any other control sequence is dropped.

const MAX_LINES = 5000;
const MAX_CHARACTERS = 500_000;
const MAX_LINE_LENGTH = 20_000;
const MAX_COLUMN = 300; // How far to the right the cursor can be sent.
// A control sequence, a window title or link, another escape, or a single character.
const TOKEN =
  /\x1b\[([0-?]*)[ -/]*([@-~])|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|[^]/gu;
// The start of an escape, whose end may be in the next piece of the output.
const UNFINISHED_ESCAPE = /\x1b(?:\[[ -?]{0,64}|\][^\x07\x1b\n]{0,2000}\x1b?|[ -/]{0,4})$/;
const CUBE_LEVELS = [0, 95, 135, 175, 215, 255];

export class Terminal {
  lines = [newLine(0)]; // Each has a `number`, its `characters`, and the `styles` of those.
  hasDroppedLines = false;
  #row = 0;
  #column = 0;
  #look = {}; // The CSS properties of what is written next.
  #style = ""; // The same, as text.
  #unfinished = "";

  get isEmpty() {
    return this.lines.length === 1 && !this.lines[0].characters.length;
  }

  write(piece) {
    const text = this.#unfinished + piece;
    this.#unfinished = text.match(UNFINISHED_ESCAPE)?.[0] ?? "";
    const whole = text.slice(0, text.length - this.#unfinished.length);
    for (const [token, parameters, command] of whole.matchAll(TOKEN)) {
      if (command) {
        this.#follow(command, parameters.split(/[;:]/).map(Number));
      } else if (token === "\n") {
        this.#startLine();
      } else if (token === "\r") {
        this.#column = 0;
      } else if (token === "\b") {
        this.#column = Math.max(0, this.#column - 1);
      } else if (token === "\t" || (token >= " " && token !== "\x7f")) {
        this.#put(token);
      }
    }
    this.#dropOldLines();
  }

  #put(character) {
    if (this.#column === MAX_LINE_LENGTH) this.#startLine();
    const { characters, styles } = this.lines[this.#row];
    while (characters.length < this.#column) {
      styles[characters.length] = "";
      characters.push(" ");
    }
    characters[this.#column] = character;
    styles[this.#column] = this.#style;
    this.#column += 1;
  }

  #startLine() {
    this.#row += 1;
    this.#column = 0;
    this.lines[this.#row] ??= newLine(this.lines.at(-1).number + 1);
  }

  #follow(command, numbers) {
    const count = numbers[0] || 1;
    const line = this.lines[this.#row];
    if (command === "m") {
      this.#look = withGraphics(this.#look, numbers);
      const properties = Object.entries(this.#look).filter(([, value]) => value);
      this.#style = properties.map(([name, value]) => `${name}: ${value};`).join(" ");
    } else if (command === "A" || command === "F") {
      this.#row = Math.max(0, this.#row - count);
      if (command === "F") this.#column = 0;
    } else if (command === "B") {
      this.#row = Math.min(this.lines.length - 1, this.#row + count);
    } else if (command === "G") {
      this.#column = Math.min(count, MAX_COLUMN) - 1;
    } else if (command === "K" && numbers[0] !== 1) {
      line.characters.splice(numbers[0] === 2 ? 0 : this.#column);
    }
  }

  #dropOldLines() {
    let first = this.lines.length - 1;
    let characterCount = this.lines[first].characters.length;
    while (first > 0 && this.lines.length - first < MAX_LINES && characterCount < MAX_CHARACTERS) {
      first -= 1;
      characterCount += this.lines[first].characters.length;
    }
    this.lines.splice(0, first);
    this.#row = Math.max(0, this.#row - first);
    this.hasDroppedLines ||= first > 0;
  }
}

// Divides a line into stretches, each of which has a `text` and one `style`.
export function stretchesOf({ characters, styles }) {
  const stretches = [];
  for (const [column, character] of characters.entries()) {
    if (styles[column] !== stretches.at(-1)?.style) {
      stretches.push({ style: styles[column], text: "" });
    }
    stretches.at(-1).text += character;
  }
  return stretches;
}

function newLine(number) {
  return { number, characters: [], styles: [] };
}

// Applies the codes of a "select graphic rendition" sequence to some CSS properties.
function withGraphics(oldLook, codes) {
  let look = { ...oldLook };
  while (codes.length) {
    const code = codes.shift();
    const isColour = (code >= 30 && code <= 49) || (code >= 90 && code <= 107);
    if (code === 0) look = {};
    if (code === 1 || code === 22) look["font-weight"] = code === 1 && "bold";
    if (code === 3 || code === 23) look["font-style"] = code === 3 && "italic";
    if (code === 4 || code === 24) look["text-decoration"] = code === 4 && "underline";
    if (isColour) {
      const isBackground = code >= 100 || (code >= 40 && code <= 49);
      look[isBackground ? "background-color" : "color"] = colourOf(code, codes);
    }
  }
  return look;
}

// Returns the colour that a code selects. An extended colour takes its values out of `laterCodes`.
function colourOf(code, laterCodes) {
  const digit = code % 10;
  if (digit === 9) return null;
  if (digit < 8) return `var(--ansi${digit})`;
  if (laterCodes.shift() === 2) return `rgb(${laterCodes.splice(0, 3).join(", ")})`;
  const index = laterCodes.shift();
  if (index < 16) return `var(--ansi${index % 8})`;
  if (index >= 232)
    return `rgb(${Array(3)
      .fill(8 + 10 * (index - 232))
      .join(", ")})`;
  const levels = [36, 6, 1].map((place) => CUBE_LEVELS[Math.floor((index - 16) / place) % 6]);
  return `rgb(${levels.join(", ")})`;
}
