// Obtains a wake pass if the page's mode requires one, and reloads the page.

/** @type {(mode: "waking" | "click" | "no-cookies") => void} */
function setMode(mode) {
  document.documentElement.dataset.mode = mode;
}

/** Sends a marked POST, which the gateway answers itself. @type {(action: "install" | "confirm") => Promise<number>} */
async function sendPassAction(action) {
  const url = location.origin + location.pathname + location.search;
  const response = await fetch(url, { method: "POST", body: new URLSearchParams({ wakegate_pass: action }) });
  return response.status;
}

/** @type {() => Promise<void>} */
async function obtainPassAndReload() {
  setMode("waking");
  try {
    await sendPassAction("install");
    // The cookie is HttpOnly, so only the gateway can tell whether the browser stored it.
    const status = await sendPassAction("confirm");
    if (status === 204) location.reload();
    else setMode(status === 403 ? "no-cookies" : "click");
  } catch {
    setMode("click");
  }
}

/** Counts this load, and returns whether the reloads keep arriving without their pass. @type {() => boolean} */
function detectReloadLoop() {
  try {
    const [navigation] = /** @type {PerformanceNavigationTiming[]} */ (performance.getEntriesByType("navigation"));
    /** @type {number[]} */
    const storedTimes = navigation.type === "reload" ? JSON.parse(sessionStorage.wakegate_loads ?? "[]") : [];
    const loadTimes = [...storedTimes.filter((time) => Date.now() - time < 60_000), Date.now()];
    sessionStorage.wakegate_loads = JSON.stringify(loadTimes);
    return loadTimes.length > 3;
  } catch {
    return false;
  }
}

document.forms[0].addEventListener("submit", (event) => {
  event.preventDefault();
  void obtainPassAndReload();
});

const initialMode = document.documentElement.dataset.mode;
if (initialMode === "browser") {
  if (detectReloadLoop()) setMode("click");
  else void obtainPassAndReload();
}
// The gateway holds each reload until the function is ready, for up to a second.
if (initialMode === "waking") setTimeout(() => location.reload(), 100);
