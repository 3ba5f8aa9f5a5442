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

addEventListener("pointermove", (event) => {
  // A browser also sends this event, without movement, when the page has scrolled.
  if (event.movementX || event.movementY) pointerMovedAt = performance.now();
});

main.addEventListener("click", (event) => {
  const isTooSoon = event.pointerType === "touch" && performance.now() - rowsMovedAt < REACTION_MS;
  if (isTooSoon && event.target.closest(".row")) event.preventDefault();
});

// Whether this node is a row that has the focus or the pointer.
export function isInUse(node) {
  if (!node.classList?.contains("row")) return false;
  return node.matches(":focus-within") || node.contains(aimedAt());
}

// Calls `draw`, and then puts back the focus and whatever was under the pointer.
export function keepingPlace(draw) {
  const focused = document.activeElement;
  const target = aimedAt();
  const targetTop = target?.getBoundingClientRect().top;
  const rowTops = new Map([...main.querySelectorAll(".row")].map((row) => [row, topOf(row)]));
  draw();
  if ([...rowTops].some(([row, top]) => topOf(row) !== top)) rowsMovedAt = performance.now();
  // An element loses the focus if it is moved among its siblings.
  if (focused.isConnected && focused !== document.activeElement) {
    focused.focus({ preventScroll: true });
  }
  if (target?.isConnected) scrollExactly(target.getBoundingClientRect().top - targetTop);
}

// Returns to the top, for a new page.
export function resetPlace() {
  extraTopPx = 0;
  main.style.marginTop = document.body.style.minHeight = "";
  scrollTo(0, 0);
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
