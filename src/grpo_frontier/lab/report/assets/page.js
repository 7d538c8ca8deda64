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
