"use strict";

function createElement(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

// Empty cells sort last in either direction.
function sortRows(body, column, isNumber, sign) {
  const order = new Intl.Collator(undefined, { numeric: true });
  const compare = isNumber ? (a, b) => a - b : order.compare;
  const getText = (row) => row.cells[column].textContent;
  body.append(...[...body.rows].sort((a, b) => !getText(a) - !getText(b) || sign * compare(getText(a), getText(b))));
}

function addTableControls(table) {
  const headers = [...table.tHead.rows[0].cells];
  for (const header of headers) {
    const button = createElement("button", { type: "button", textContent: header.textContent });
    header.replaceChildren(button);
    button.addEventListener("click", () => {
      const ascending = header.ariaSort !== "ascending";
      headers.forEach((other) => (other.ariaSort = null));
      header.ariaSort = ascending ? "ascending" : "descending";
      sortRows(table.tBodies[0], header.cellIndex, header.classList.contains("number"), ascending ? 1 : -1);
    });
  }
  if (table.tBodies[0].rows.length > 5) {
    const filter = createElement("input", { type: "search", className: "filter", placeholder: "Filter rows", ariaLabel: "Filter rows" });
    table.parentElement.before(filter);
    filter.addEventListener("input", () => {
      const words = filter.value.toLowerCase().split(/\s+/);
      for (const row of table.tBodies[0].rows) {
        const text = [...row.cells].map((cell) => cell.textContent.toLowerCase()).join("\n");
        row.hidden = !words.every((word) => text.includes(word));
      }
    });
  }
}

// Replaces the download links of a figure. `urls` maps a file extension to a function that returns its URL.
// `name` is added to the file name.
function setDownloadLinks(figure, urls, name) {
  const number = [...document.querySelectorAll("figure")].indexOf(figure) + 1;
  const stem = name ? `figure-${number}-${name}` : `figure-${number}`;
  const links = Object.entries(urls).map(([extension, getUrl]) => {
    const link = createElement("a", { href: "#", download: `${stem}.${extension}`, textContent: extension.toUpperCase() });
    link.addEventListener("click", () => (link.href = getUrl()));
    return link;
  });
  figure.querySelectorAll("figcaption a").forEach((link) => link.remove());
  figure.querySelector("figcaption").append(...links);
}

document.querySelectorAll("table").forEach(addTableControls);

for (const figure of document.querySelectorAll("figure:has(img)")) {
  const urls = { svg: () => figure.querySelector("img").src };
  if (figure.dataset.tsv) urls.tsv = () => `data:text/tab-separated-values;base64,${figure.dataset.tsv}`;
  setDownloadLinks(figure, urls);
}

// Collapsed tables are part of the printed page.
addEventListener("beforeprint", () => document.querySelectorAll("details").forEach((details) => (details.open = true)));
