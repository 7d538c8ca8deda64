for (const button of document.querySelectorAll("th button")) {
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

// navigator.clipboard is denied to a sandboxed frame, and copying a selection is not.
for (const button of document.querySelectorAll(".command button")) {
  button.addEventListener("click", () => {
    getSelection().selectAllChildren(button.previousElementSibling);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
}

// MLflow shows the page in a sandboxed frame, which may neither follow a link nor download.
for (const link of document.querySelectorAll('a[href^="#"]')) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    document.getElementById(link.getAttribute("href").slice(1)).scrollIntoView();
  });
}
if (window !== top) {
  for (const link of document.querySelectorAll(".download")) link.hidden = true;
  for (const text of document.querySelectorAll(".beside-the-page")) text.hidden = false;
}
