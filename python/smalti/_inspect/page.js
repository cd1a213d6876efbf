// Choosing anything that belongs to a source line marks all else that does, and brings it into view in each pane.
function choose(event) {
  const chosen = event.target.closest("[data-line]");
  if (!chosen) return;
  const section = chosen.closest("section");
  for (const item of section.querySelectorAll("[data-line]")) {
    item.classList.toggle("chosen", item.dataset.line === chosen.dataset.line);
  }
  for (const pane of section.querySelectorAll(".pane")) {
    const first = pane.querySelector(".chosen");
    if (first && !pane.contains(chosen)) pane.scrollTop = first.offsetTop - pane.clientHeight / 4;
  }
}
document.addEventListener("click", choose);
document.addEventListener("keydown", (event) => event.key === "Enter" && choose(event));
