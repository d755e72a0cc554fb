// The server renders every page. This fetches parts of one again, and spares some forms a reload.

/** @param {string} selector @param {ParentNode} within @returns {HTMLElement[]} */
const all = (selector, within = document) => Array.from(within.querySelectorAll(selector));

/** @param {Response} response */
const parse = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");

/** @param {boolean} isStale */
const showStale = (isStale) => document.getElementById("stale")?.toggleAttribute("hidden", !isStale);

/** Keeps the focus on the same control. @param {HTMLElement} old @param {HTMLElement} fresh */
function replace(old, fresh) {
  /** @param {Element} control */
  const identity = (control) =>
    ["name", "href", control.matches("button, [type=checkbox]") ? "value" : "id"]
      .map((name) => control.getAttribute(name))
      .join(" ");
  const focused = document.activeElement;
  const wanted = focused && old.contains(focused) && identity(focused);
  const scrolled = all(".choices, .scroll", old).map((box) => [box.scrollLeft, box.scrollTop]);
  old.replaceWith(fresh);
  decorate();
  all(".choices, .scroll", fresh).forEach((box, n) => box.scrollTo(scrolled[n]?.[0] ?? 0, scrolled[n]?.[1] ?? 0));
  all("a, button, input, select, textarea", fresh)
    .find((control) => identity(control) === wanted)
    ?.focus({ preventScroll: true });
}

/** Whether the visitor is typing in it, or selecting from it. @param {HTMLElement} part */
function isInUse(part) {
  const selection = getSelection();
  const typed = Array.from(part.querySelectorAll("input")).some((input) => input.value !== input.defaultValue);
  return typed || (selection?.isCollapsed === false && part.contains(selection.anchorNode));
}

/** Each `data-live` part gives the seconds between fetches. */
async function keepLive() {
  for (let parts = all("[data-live]"); parts.length > 0; parts = all("[data-live]")) {
    await new Promise((wake) => setTimeout(wake, 1000 * Number(parts[0].dataset.live)));
    if (document.hidden) continue;
    const response = await fetch(location.href).catch(() => undefined);
    if (response?.redirected) return location.reload();
    const page = response?.ok ? await parse(response).catch(() => undefined) : undefined;
    showStale(!page);
    if (!page) continue;
    document.title = page.title;
    for (const old of parts) {
      const fresh = page.getElementById(old.id);
      if (fresh && !fresh.isEqualNode(old) && !isInUse(old)) replace(old, fresh);
    }
  }
}

/** Sends a `data-swap` form, and shows the one that comes back. @param {HTMLFormElement} form @param {HTMLElement | null} button */
async function send(form, button) {
  /** @param {HTMLElement | null} pressed */
  const fields = (pressed) =>
    new URLSearchParams(Array.from(new FormData(form, pressed), ([name, value]) => [name, String(value)]));
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  const sent = String(fields(null));
  const response = await fetch(form.action, { method: "POST", body: fields(button) }).catch(() => undefined);
  const page = response && (await parse(response).catch(() => undefined));
  form.ariaBusy = null;
  showStale(!page);
  if (!response || !page) return;
  if (response.redirected) return location.assign(response.url);
  // The answer would undo what has been changed since.
  if (String(fields(null)) !== sent) return send(form, button);
  const [fresh, main] = [page.getElementById(form.id), page.querySelector("main")];
  if (fresh) replace(form, fresh);
  else if (main) replace(all("main")[0], main);
  if (button) all("[data-result]")[0]?.scrollIntoView({ block: "nearest" });
}

/** Filters the lists that have a search, and numbers the editor's lines. */
function decorate() {
  for (const search of document.querySelectorAll("input")) {
    const wanted = search.value.trim().toLowerCase();
    for (const choice of search.dataset.search ? all(`#${search.dataset.search} label`) : []) {
      choice.hidden = !choice.textContent?.toLowerCase().includes(wanted);
    }
  }
  for (const editor of all(".editor")) {
    const lines = editor.querySelector("textarea")?.value.split("\n") ?? [];
    all("pre", editor)[0].textContent = lines.map((_, n) => `${n + 1}\n`).join("");
  }
}

document.addEventListener("input", decorate);

document.addEventListener("change", ({ target }) => {
  const form = target instanceof Element && target.matches("[data-resend]") && target.closest("form");
  if (form) void send(form, null);
});

document.addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  if (question && !confirm(question)) return event.preventDefault();
  if (event.target instanceof HTMLFormElement && event.target.matches("[data-swap]")) {
    event.preventDefault();
    void send(event.target, event.submitter);
  }
});

document.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLButtonElement)) return;
  const dialog = document.getElementById(target.dataset.open ?? "");
  if (dialog instanceof HTMLDialogElement) dialog.showModal();
  if (target.matches("[data-close]")) target.closest("dialog")?.close();
  if (target.matches("[data-back]")) history.back();
});

decorate();
void keepLive();
