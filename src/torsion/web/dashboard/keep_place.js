// Keeping what the user is aiming at in its place, so that a click never lands on another job.
//
// A refresh may add or remove rows above the pointer. The page then scrolls by the same distance.

const TARGETS = "main :is(a, button, input)";
// For this long after the pointer has moved, the user may be on the way to a link in its row.
const AIMING_MS = 2000;
// A finger gives no warning. A tap this soon after rows have moved was meant for what was there.
const REACTION_MS = 500;

const main = document.querySelector("main");
let pointerMovedAt = -Infinity;
let rowsMovedAt = -Infinity;
let extraTopPx = 0;
let expectsChange = false; // The user has asked for other rows, so none needs to stay.
let isNewPage = false;
let lastClicked;

// A page is drawn some time after its address changes, which is too late for the browser's own way.
history.scrollRestoration = "manual";

addEventListener("pointermove", (event) => {
  // A browser also sends this event, without movement, when the page has scrolled.
  if (event.movementX || event.movementY) pointerMovedAt = performance.now();
});

document.addEventListener("click", checkClick, { capture: true });

// Ignores a click that was meant for something else, and notes the place for the Back button.
function checkClick(event) {
  const target = event.target.closest("a, button, input");
  const isTooSoon = event.pointerType === "touch" && performance.now() - rowsMovedAt < REACTION_MS;
  // The first half of a double click may put another button or link under the pointer.
  const isStraySecondClick =
    event.detail > 1 && target?.matches("a, button") && target !== lastClicked;
  if (isStraySecondClick || (isTooSoon && target?.closest(".row"))) {
    event.preventDefault();
    event.stopPropagation();
    return;
  }
  lastClicked = target;
  history.replaceState({ scrollY }, "");
}

// Whether this node is a row that has the focus or the pointer.
export function isInUse(node) {
  if (expectsChange || !node.classList?.contains("row")) return false;
  return node.matches(":focus-within") || node.contains(aimedAt());
}

// Calls `draw`, and then puts back the focus and whatever was under the pointer.
export function keepingPlace(draw) {
  const focused = document.activeElement;
  const target = expectsChange ? null : aimedAt();
  const targetTop = target?.getBoundingClientRect().top;
  const rowTops = new Map([...main.querySelectorAll(".row")].map((row) => [row, topOf(row)]));
  draw();
  if (!expectsChange && [...rowTops].some(([row, top]) => topOf(row) !== top))
    rowsMovedAt = performance.now();
  if (isNewPage) scrollToStart();
  expectsChange = isNewPage = false;
  // An element loses the focus if it is moved among its siblings.
  if (focused.isConnected && focused !== document.activeElement) {
    focused.focus({ preventScroll: true });
  }
  if (target?.isConnected) scrollExactly(target.getBoundingClientRect().top - targetTop);
}

// Lets the next drawing move anything, because the user has asked for other contents.
export function forgetAim() {
  expectsChange = true;
  extraTopPx = 0;
  main.style.marginTop = document.body.style.minHeight = "";
}

export function resetPlace() {
  forgetAim();
  isNewPage = true;
}

// Goes to where the user was before, or to the element that the page has marked, or to the top.
function scrollToStart() {
  const marked = main.querySelector("[data-start-here]");
  scrollTo(0, history.state?.scrollY ?? (marked ? topOf(marked) : 0));
}

function aimedAt() {
  const isAiming = performance.now() - pointerMovedAt < AIMING_MS;
  const row = isAiming ? main.querySelector(".row:hover") : null;
  return document.querySelector(`${TARGETS}:hover`) ?? row;
}

function topOf(element) {
  return element.getBoundingClientRect().top + scrollY;
}

// Scrolls by this distance. If the page has no room for that, it gets empty space above or below.
function scrollExactly(distancePx) {
  if (!distancePx) return;
  const wantedPx = scrollY + distancePx - extraTopPx;
  extraTopPx = Math.max(0, -wantedPx);
  main.style.marginTop = `${extraTopPx}px`;
  document.body.style.minHeight = `${Math.max(0, wantedPx) + innerHeight}px`;
  scrollTo(scrollX, Math.max(0, wantedPx));
}
