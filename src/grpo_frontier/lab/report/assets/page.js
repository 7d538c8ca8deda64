for (const button of document.querySelectorAll("table.settings th button")) {
  button.addEventListener("click", () => {
    const heading = button.parentElement;
    const body = heading.closest("table").tBodies[0];
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const rows = [...body.rows].sort((first, second) => {
      const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex]);
      if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent; // blanks last
      const gap = a.dataset.number - b.dataset.number;
      return sign * (Number.isNaN(gap) ? a.textContent.localeCompare(b.textContent) : gap);
    });
    body.append(...rows);
  });
}

// MLflow shows the page in a sandboxed frame, which may neither follow a link nor download.
for (const link of document.querySelectorAll('a[href^="#"]')) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    const target = document.getElementById(link.getAttribute("href").slice(1));
    document.querySelector(".target")?.classList.remove("target");
    target.classList.add("target");
    target.scrollIntoView({ block: target.matches("tr") ? "center" : "start" });
  });
}
if (window !== top) {
  for (const link of document.querySelectorAll(".download")) link.hidden = true;
  for (const text of document.querySelectorAll(".beside-the-page")) text.hidden = false;
}
