// Each entry opens its worst token. `data` has, by row, the token view's HTML (escaped in Python) and its data.
const view = root.querySelector(".od-opened > .od-tokens");
const buttons = [...root.querySelectorAll(".od-spots button")];

function open(button) {
  const [html, trace] = data[button.dataset.row];
  for (const other of buttons) other.setAttribute("aria-pressed", other === button);
  for (const child of [...view.children]) if (!child.matches("style, script")) child.remove();
  view.insertAdjacentHTML("beforeend", html);
  view.odStart({ ...trace, worst: Number(button.dataset.at) });
  view.querySelector(".od-answer").scrollIntoView({ block: "nearest" });
}

for (const button of buttons) button.addEventListener("click", () => open(button));
root.querySelector(".od-hint").textContent = " Choose one to see its worst token.";
