"use strict";
// The selection of a factor and a gene, and the two charts that follow it. See build_score_chart and build_gene_chart.

const DIGITS = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-_";
const MAX_LISTED_FEATURES = 30;
const GENE_COLUMNS = ["gene", "ligand", "receptor"];
const [scoreFigure, geneFigure] = ["scores", "genes"].map((kind) => document.querySelector(`[data-chart=${kind}]`));
const scoreData = scoreFigure && readChartData(scoreFigure);
const controls = {};
let decodedGeneData, geneData, selectedGene;

function createSelect(label, names, onChange) {
  const select = createElement("select", { onchange: onChange, ariaLabel: label });
  select.append(...names.map((name) => new Option(name, name)));
  const wrapper = createElement("label", { textContent: `${label} ` });
  wrapper.append(select);
  return select;
}

const findVariable = (name) => scoreData.variables.find((variable) => variable.name === name);
const getScores = () => scoreData.variables.findLast((variable) => variable.name === controls.factor.value).values;

function buildSampleRow(index, names) {
  return Object.fromEntries([["sample", scoreData.samples[index]], ...names.filter(Boolean).map((name) => [name, findVariable(name).values[index]])]);
}

function drawScores() {
  const [x, colour] = [controls.x.value, controls.colour.value];
  const y = `${controls.factor.value} score`;
  const join = controls.join?.checked ? scoreData.donor : null;
  const rows = getScores().map((score, index) => ({ ...buildSampleRow(index, [x, colour, scoreData.donor]), [y]: score }));
  const levels = Object.fromEntries(scoreData.variables.map(({ name, levels }) => [name, levels]));
  showChart(scoreFigure, drawPoints(rows, { x, y, colour, join, levels, hasMedians: true }), controls.factor.value);
}

// The inverse of _encode in gene_chart.py.
async function decodeArray(text, Type) {
  const stream = new Response(Uint8Array.fromBase64(text)).body.pipeThrough(new DecompressionStream("deflate"));
  const planes = await new Response(stream).bytes();
  const [bytes, size] = [new Uint8Array(planes.length), Type.BYTES_PER_ELEMENT];
  for (let plane = 0, source = 0; plane < size; plane++) {
    for (let target = plane; target < bytes.length; target += size) bytes[target] = planes[source++];
  }
  return new Type(bytes.buffer);
}

async function decodeGeneData() {
  const data = readChartData(geneFigure);
  const types = { genes: Uint32Array, loadings: Int32Array, ranges: Float16Array, tests: Uint32Array, slopes: Int32Array, expressed: Uint8Array, background: Uint8Array };
  await Promise.all(data.views.flatMap((view) => Object.entries(types).map(async ([name, Type]) => (view[name] = await decodeArray(view[name], Type)))));
  return data;
}

const hasBit = (mask, index) => Boolean(mask[index >> 3] & (1 << (index & 7)));

function describeGeneState(view, gene) {
  if (view.genes.includes(gene)) return "fitted";
  if (hasBit(view.expressed, gene)) return "expressed, not fitted";
  return hasBit(view.background, gene) ? "background (ambient RNA)" : null;
}

// A fitted gene shows the model's loadings, and any other gene the slopes of its significant tests.
function appendGeneRow(body, view, gene, state) {
  const [row, factorCount] = [view.genes.indexOf(gene), scoreData.factors.length];
  const line = Object.assign(body.insertRow(), { onclick: () => ((selectedGene = gene), drawGene()) });
  for (const textContent of [geneData.names[gene][0], view.name, state]) Object.assign(line.insertCell(), { textContent });
  for (const factor of d3.range(factorCount)) {
    const slope = view.slopes[view.tests.indexOf(gene * factorCount + factor)];
    const hundredths = row < 0 ? slope : view.loadings[row * factorCount + factor];
    const textContent = hundredths === undefined ? "" : (hundredths / 100).toFixed(2);
    Object.assign(line.insertCell(), { className: slope === undefined ? "number" : "number significant", textContent });
  }
}

function describeGeneTable({ minSlope, maxFdr }) {
  if (minSlope === null) return "The gene's loading on each factor.";
  const limit = minSlope ? ` with an absolute slope of ${minSlope} or more` : "";
  return `The gene's loading on each factor, in bold if its test passes an FDR of ${100 * maxFdr}%${limit}. Only highly variable genes are fitted; the others show the slopes of such tests, and have no plot. A view that does not express the gene has no row.`;
}

function drawGene() {
  const views = geneData?.views.filter((view) => view.genes.includes(selectedGene)) ?? [];
  geneFigure.hidden = !views.length;
  if (!views.length) return;
  const [gene, colour] = [geneData.names[selectedGene][0], controls.colour.value || controls.x.value];
  const [x, scores] = [`${controls.factor.value} score`, getScores()];
  const [size, rows, svg] = [210, [], d3.create("svg").style("font", FONT)];
  const columnCount = Math.max(Math.floor((getAvailableWidth() - 180) / size), 1);
  const variable = findVariable(colour);
  const scale = { ...configureColour(variable.levels), domain: variable.levels ?? d3.extent(variable.values) };
  const titles = shortenLabels(views.map(({ name }) => name), 24);
  let panel;
  for (const [position, view] of views.entries()) {
    const row = view.genes.indexOf(selectedGene);
    const own = view.samples.map((sample, index) => {
      const level = DIGITS.indexOf(view.values[row * view.samples.length + index]);
      const value = level === DIGITS.length - 1 ? null : view.ranges[2 * row] + (view.ranges[2 * row + 1] * level) / (DIGITS.length - 2);
      return { ...buildSampleRow(sample, [colour]), view: view.name, [x]: scores[sample], [gene]: value && Number(value.toPrecision(3)) };
    });
    const subset = own.length < view.sampleCount ? ` (${own.length} of ${view.sampleCount})` : "";
    [panel] = drawPoints(own, { x, y: gene, colour, scale, width: size, height: size - 90, title: titles[position] + subset, levels: { [colour]: variable.levels } });
    svg.append(() => panel).attr("x", size * (position % columnCount)).attr("y", size * Math.floor(position / columnCount));
    rows.push(...own);
  }
  svg.attr("width", size * Math.min(views.length, columnCount)).attr("height", size * Math.ceil(views.length / columnCount));
  showChart(geneFigure, [appendLegend(Object.assign(svg.node(), { scale: panel.scale, legend: panel.legend }), colour), () => rows], `${controls.factor.value}-${gene}`);
}

async function searchGenes() {
  geneData = await (decodedGeneData ??= decodeGeneData());
  const text = controls.gene.value.toLowerCase().trim();
  const queries = text.split(/[\s,;]+/).filter(Boolean);
  const matchNames = (test) => d3.range(geneData.names.length).filter((gene) => geneData.names[gene].some((name) => test(name.toLowerCase())));
  let genes = matchNames((name) => name === text || queries.includes(name));
  // The subunits of a complex are joined by "_".
  if (!genes.length) genes = matchNames((name) => text.split("_").includes(name));
  if (!genes.length) genes = matchNames((name) => queries.some((query) => name.startsWith(query)));
  const body = controls.loadings.tBodies[0];
  body.replaceChildren();
  for (const gene of genes.slice(0, MAX_LISTED_FEATURES)) {
    for (const view of geneData.views) {
      const state = describeGeneState(view, gene);
      if (state) appendGeneRow(body, view, gene, state);
    }
  }
  const count = genes.length > MAX_LISTED_FEATURES ? `The first ${MAX_LISTED_FEATURES} of ${genes.length}` : genes.length;
  controls.status.value = !queries.length ? "" : genes.length ? `${count} found` : "Not expressed in any view, or not in the atlas; see dropped.tsv.";
  controls.legend.textContent = describeGeneTable(geneData);
  controls.results.hidden = !genes.length;
  selectedGene = genes[0];
  drawGene();
}

async function selectGene(name) {
  controls.gene.value = name;
  await searchGenes();
  controls.gene.scrollIntoView();
}

function selectFactor(factor) {
  controls.factor.value = factor;
  controls.x.value = scoreData.defaults[factor];
  for (const tab of document.querySelectorAll("[data-factor]")) tab.hidden = tab.dataset.factor !== factor;
  drawScores();
  drawGene();
}

function addControls() {
  const names = scoreData.variables.map(({ name }) => name);
  const redraw = () => (drawScores(), drawGene());
  controls.factor = createSelect("Factor", scoreData.factors, () => selectFactor(controls.factor.value));
  controls.x = createSelect("Against", names, redraw);
  controls.colour = createSelect("Colour", ["", ...names], redraw);
  const bar = createElement("div", { className: "controls" });
  bar.append(...[controls.factor, controls.x, controls.colour].map((select) => select.parentElement));
  if (scoreData.donor) {
    controls.join = createElement("input", { type: "checkbox", checked: scoreData.samples.length <= 100, onchange: drawScores });
    bar.appendChild(createElement("label")).append(controls.join, ` Join each ${scoreData.donor}`);
  }
  scoreFigure.parentElement.querySelector("h2").after(bar);

  controls.gene = createElement("input", { type: "search", placeholder: "Gene names", ariaLabel: "Gene names", oninput: searchGenes });
  controls.status = createElement("output", { className: "caption" });
  controls.loadings = createElement("table");
  const header = controls.loadings.createTHead().insertRow();
  header.append(...["gene", "view", "state", ...scoreData.factors].map((textContent, index) => createElement("th", { textContent, className: index > 2 ? "number" : "" })));
  controls.loadings.createTBody();
  const search = createElement("div", { className: "search" });
  geneFigure.replaceWith(search);
  search.append(controls.gene, " ", controls.status, Object.assign(geneFigure, { hidden: true }));
  controls.results = search.appendChild(createElement("div", { hidden: true }));
  controls.legend = controls.results.appendChild(createElement("p", { className: "caption" }));
  controls.results.appendChild(createElement("div", { className: "scroll" })).append(controls.loadings);
  addTableControls(controls.loadings);

  // A factor's or gene's name in any table selects it.
  const linkCell = (cell, onclick) => cell.replaceChildren(createElement("button", { type: "button", className: "link", textContent: cell.textContent, onclick }));
  for (const cell of document.querySelectorAll("td:not(.number)")) {
    const name = cell.textContent;
    if (scoreData.factors.includes(name)) linkCell(cell, () => (selectFactor(name), bar.parentElement.scrollIntoView()));
    else if (GENE_COLUMNS.includes(cell.closest("table").tHead.rows[0].cells[cell.cellIndex].textContent)) linkCell(cell, () => selectGene(name));
  }
}

if (scoreData) {
  addControls();
  selectFactor(scoreData.factors[0]);
}
