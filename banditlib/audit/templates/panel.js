// The review panel's controls. panel.py decides what is shown; every message names the screen it was meant for.
const REPLY_TIMEOUT = 2000; // ms without a reply, after which the keys pressed since are discarded

function render({ model, el }) {
  const listId = `bl-classes-${Math.random().toString(36).slice(2)}`;
  el.innerHTML = `
    <div class="bl-panel" tabindex="0" data-lm-suppress-shortcuts="true">
      <div role="status"></div>
      <div class="bl-controls">
        <button data-key="k"><kbd>K</kbd> Keep the label</button>
        <button data-key="c"><kbd>C</kbd> Change to <b></b></button>
        <label><kbd>L</kbd> <input list="${listId}" aria-label="Another class" placeholder="Another class"
          autocomplete="off" data-lm-suppress-shortcuts="true"></label>
        <button data-key="s"><kbd>S</kbd> Skip</button>
        <button data-key="u"><kbd>U</kbd> Undo</button>
        <button data-key="arrowleft"><kbd>←</kbd> Back</button>
        <button data-key="arrowright"><kbd>→</kbd> Next</button>
      </div>
      <datalist id="${listId}"></datalist>
      <div role="alert"></div>
      <div class="bl-example"></div>
      <details class="bl-earlier"><summary>Earlier answers, latest first</summary><div></div></details>
    </div>`;
  const find = (selector) => el.querySelector(selector);
  const findButton = (key) => find(`[data-key="${CSS.escape(key)}"]`);
  const showWarning = (text) => (find("[role=alert]").textContent = text);
  const [panel, input, classes] = [find(".bl-panel"), find("input"), model.get("classes")];
  for (const element of el.querySelectorAll("button, summary")) element.dataset.lmSuppressShortcuts = "true";
  find("datalist").append(...classes.map((name) => new Option(name, name)));
  let screen, timer;
  let queue = []; // functions that make a message from the screen, for keys pressed before it was ready

  // The index of the class that `text` names, or that it alone starts; -1 if there is none or several.
  function findClass(text) {
    const fold = (name) => name.normalize("NFC").toLowerCase();
    for (const matches of [(n) => n === text, (n) => fold(n) === fold(text), (n) => fold(n).startsWith(fold(text))]) {
      const found = classes.filter(matches);
      if (found.length) return found.length === 1 ? classes.indexOf(found[0]) : -1;
    }
    return -1;
  }
  const getChoice = () => (input.value.trim() ? findClass(input.value.trim()) : screen.suggested);
  const showChoice = () => (find("[data-key=c] b").textContent = classes[getChoice()] ?? "…");
  const isVisible = () => Boolean(screen.card) && !find(".bl-head + .bl-missing");
  const makeAnswer = (value) => isVisible() && value >= 0 && { action: "answer", value };

  function enqueue(makeMessage) {
    if (panel.hasAttribute("data-stalled")) return;
    queue.push(makeMessage);
    input.value = "";
    panel.focus({ preventScroll: true });
    sendNext();
  }
  function sendNext() {
    if (!panel.hasAttribute("data-ready") || !queue.length) return;
    const message = queue.shift()();
    if (!message) return void (queue = []);
    panel.removeAttribute("data-ready");
    timer = setTimeout(stall, REPLY_TIMEOUT, "The kernel is busy or gone, so keys are ignored until it replies.");
    model.send({ ...message, screen: screen.number });
  }
  function stall(reason) {
    queue = [];
    panel.setAttribute("data-stalled", "");
    showWarning(`${reason} After a restart, run the cells again; earlier answers are saved.`);
  }
  const actions = {
    k: () => enqueue(() => makeAnswer(screen.label)),
    c: () => {
      const [text, choice] = [input.value.trim(), getChoice()];
      if (text && choice < 0) showWarning(`Nothing was saved: “${text}” does not identify one class.`);
      else enqueue(() => makeAnswer(text ? choice : screen.suggested));
    },
    s: () => enqueue(() => ({ action: "skip" })),
    u: () => enqueue(() => ({ action: "undo" })),
    arrowleft: () => enqueue(() => ({ action: "move", value: -1 })),
    arrowright: () => enqueue(() => ({ action: "move", value: 1 })),
  };
  for (const [key, action] of Object.entries(actions)) {
    findButton(key).onclick = (event) => event.detail < 2 && action(); // a double click answers once
  }
  input.oninput = (event) => {
    showChoice();
    const isPicked = !event.inputType || event.inputType === "insertReplacementText"; // from the list
    if (isPicked) panel.focus({ preventScroll: true });
  };
  panel.onkeydown = (event) => {
    const key = event.key?.toLowerCase();
    if (!key || event.isComposing || event.ctrlKey || event.metaKey || event.altKey) return;
    event.stopPropagation();
    if (key === "escape") panel.focus();
    else if (key === "enter" && (event.target === input || (event.target === panel && input.value))) actions.c();
    else if (event.target === input) return;
    else if (key === "l") input.select(), input.focus();
    else if (Object.hasOwn(actions, key)) event.repeat || actions[key]();
    else return;
    event.preventDefault();
  };

  async function showScreen() {
    const shown = (screen = model.get("screen"));
    clearTimeout(timer);
    for (const name of ["data-ready", "data-stalled"]) panel.removeAttribute(name);
    find("[role=status]").textContent = screen.status;
    showWarning(screen.warning);
    if (screen.warning || screen.remark) queue = []; // the user has to see these before answering
    find(".bl-example").innerHTML = screen.card ?? ""; // escaped by the templates
    findButton("k").disabled = !isVisible() || screen.label < 0;
    findButton("c").disabled = !isVisible();
    findButton("s").disabled = !screen.card;
    findButton("u").disabled = !screen.undo;
    showChoice();
    find(".bl-earlier div").replaceChildren(
      ...screen.earlier.map(([value, textContent]) =>
        Object.assign(document.createElement("button"), {
          textContent,
          onclick: () => enqueue(() => ({ action: "visit", value })),
        }),
      ),
    );
    await Promise.allSettled([...el.querySelectorAll("img")].map((image) => image.decode()));
    if (screen === shown) panel.setAttribute("data-ready", ""), sendNext();
  }
  model.on("change:screen", showScreen);
  // ipywidgets emits these when the kernel restarts or the widget's channel closes.
  model.on("comm_live_update comm:close", () => stall("The panel is disconnected from its kernel."));
  showScreen();
}

export default { render };
