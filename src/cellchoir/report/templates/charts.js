"use strict";
// Draws the charts of charts.py with Observable Plot. Each draw function returns an SVG element and the rows that it shows.

const OKABE_ITO = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#F0E442", "#000000"];
const FONT = "11px system-ui, sans-serif";
const MAX_LEGEND_LEVELS = 20;
const textContext = Object.assign(createElement("canvas").getContext("2d"), { font: FONT });

const truncateLabel = (label, half = 21) => (label.length > 2 * half + 2 ? `${label.slice(0, half)}…${label.slice(-half)}` : label);
const measureLabels = (labels) => d3.max(shortenLabels(labels), (label) => textContext.measureText(label).width) ?? 0;

// Truncates the middle of long labels, but never so much that two different ones look alike.
function shortenLabels(labels, half = 21) {
  const short = labels.map((label) => label.split(" → ").map((part) => truncateLabel(part, half)).join(" → "));
  return new Set(short).size < new Set(labels).size ? shortenLabels(labels, half + 2) : short;
}

const createTickFormat = (labels, short = shortenLabels(labels)) => (index) => short[index];
const formatValue = (value) => (typeof value === "number" ? d3.format(".3~g")(value) : (value ?? "missing"));
const formatRow = (row) => Object.entries(row).map(([name, value]) => `${name}: ${formatValue(value)}`).join("\n");
const getAvailableWidth = () => Math.max(document.querySelector("main").clientWidth, 640);

function listLevels(values) {
  return values.some((value) => typeof value === "string") ? [...new Set(values.filter((value) => value !== null))] : null;
}

// Returns the options of a categorical x axis and the margin that it needs. Labels rotate, or are omitted, before they overlap.
function configureLabelAxis(labels, step) {
  const width = measureLabels(labels);
  if (step < 11) return [{ axis: null }, 24];
  const tickRotate = width + 6 < step ? 0 : -90;
  return [{ tickRotate, tickFormat: createTickFormat(labels) }, tickRotate ? width + 36 : 40];
}

function configureColour(levels) {
  if (!levels) return { scheme: "viridis", unknown: "#B0B0B0" };
  const range = levels.length > OKABE_ITO.length ? d3.quantize((t) => d3.interpolateTurbo(0.05 + 0.9 * t), levels.length) : OKABE_ITO;
  return { type: "ordinal", domain: levels, range, unknown: "#B0B0B0" };
}

function getLegendTicks({ type, domain }) {
  const [low, high] = d3.extent(domain);
  if (type !== "log") return d3.ticks(low, high, 3);
  const powers = d3.range(Math.ceil(Math.log10(low)), Math.floor(Math.log10(high)) + 1).map((exponent) => 10 ** exponent);
  return powers.length > 1 ? powers : [low, high];
}

// Plot puts legends outside the SVG element, where a download would lose them.
function appendLegend(svg, title) {
  const scale = svg.scale("color");
  if (!scale || (scale.type === "ordinal" && scale.domain.length > MAX_LEGEND_LEVELS)) return svg;
  const [width, height] = ["width", "height"].map((name) => Number(svg.getAttribute(name)));
  let [legendWidth, legendHeight] = [180, 60];
  if (scale.type === "ordinal") {
    const legend = d3.select(svg).append("g").attr("transform", `translate(${width + 4},16)`).attr("text-anchor", "start");
    legend.append("text").attr("font-weight", "bold").text(truncateLabel(title));
    const entries = legend.selectAll("g").data(scale.domain).join("g").attr("transform", (_, index) => `translate(5,${12 + 15 * index})`);
    entries.append("circle").attr("r", 4).attr("fill", scale.apply);
    entries.append("text").attr("x", 9).attr("dy", "0.32em").data(shortenLabels(scale.domain)).text(String);
    [legendWidth, legendHeight] = [measureLabels([title, ...scale.domain]) + 30, 30 + 15 * scale.domain.length];
  } else {
    const ramp = svg.legend("color", { label: truncateLabel(title), width: legendWidth - 8, marginLeft: 14, marginRight: 18, ticks: getLegendTicks(scale), tickFormat: "~g" });
    d3.select(ramp).attr("x", width + 4).attr("text-anchor", "start");
    svg.append(ramp);
  }
  const size = [width + legendWidth, Math.max(height, legendHeight)];
  return d3.select(svg).attr("width", size[0]).attr("height", size[1]).attr("viewBox", [0, 0, ...size]).node();
}

const createPlot = ({ marks, ...options }) => Plot.plot({ style: { font: FONT, maxWidth: "none" }, marks: marks.filter(Boolean), ...options });

function drawHeatmap({ rows, columns, axes, values, label, scale }) {
  const cells = values.map((value, index) => ({ x: index % columns.length, y: Math.floor(index / columns.length), value }));
  const toRow = ({ x, y, value }) => ({ [axes[0]]: rows[y], [axes[1]]: columns[x], [label]: value });
  const marginLeft = measureLabels(rows) + 14;
  const step = Math.min(44, (getAvailableWidth() - marginLeft - 190) / columns.length);
  const [xAxis, marginBottom] = configureLabelAxis(columns, step);
  const peak = d3.max(values, Math.abs) || 1;
  const colours = {
    linear: { scheme: "viridis", domain: [0, peak] },
    signed: { type: "linear", scheme: "burd", domain: [-peak, peak] },
    log: { type: "log", scheme: "viridis" },
  };
  const getFill = ({ value }) => (scale === "log" && !value ? null : value);
  const marks = [Plot.frame({ fill: "#BDBDBD" }), Plot.cell(cells, { x: "x", y: "y", fill: getFill, shapeRendering: "crispEdges" })];
  if (scale === "linear" && step >= 30) {
    const getText = ({ value }) => (value >= peak / 200 ? d3.format(".2~r")(value) : "");
    marks.push(Plot.text(cells, { x: "x", y: "y", text: getText, fontSize: 9, fill: ({ value }) => (value > peak / 2 ? "black" : "white") }));
  }
  marks.push(Plot.tip(cells, Plot.pointer({ x: "x", y: "y", title: (cell) => formatRow(toRow(cell)) })));
  const svg = createPlot({
    width: marginLeft + step * columns.length + 8,
    height: 8 + 17 * rows.length + marginBottom - 18,
    marginLeft, marginBottom: marginBottom - 18, marginTop: 8, marginRight: 8,
    x: { domain: d3.range(columns.length), label: null, padding: 0, round: false, tickSize: 0, ...xAxis },
    y: { domain: d3.range(rows.length), label: null, padding: 0, tickSize: 0, tickFormat: createTickFormat(rows) },
    color: colours[scale],
    marks,
  });
  if (axes[1] === "gene") svg.addEventListener("click", () => svg.value && selectGene(columns[svg.value.x]));
  return [appendLegend(svg, label), () => cells.map(toRow)];
}

// A categorical variable is drawn on a linear scale of level indices, so that its points can be offset.
// With a colour `scale`, the plot is one panel of several, and the caller adds the legend.
function drawPoints(rows, { x, y, colour, interval, rule, join, levels = {}, isSigned, hasMedians, scale, width, height, title }) {
  const [xLevels, yLevels, colourLevels] = [x, y, colour].map((name) => levels[name] ?? (name ? listLevels(rows.map((row) => row[name])) : null));
  rows = rows.filter((row) => row[x] !== null && row[y] !== null);
  const isCrowded = (name, own) => own && rows.length > own.length * (colourLevels?.length ?? 1);
  const createAccessor = (name, own) => {
    if (!own) return (row) => row[name];
    const indices = new Map(own.map((level, index) => [level, index]));
    const isDodged = colourLevels && colour !== name && !(xLevels && yLevels);
    const jitter = isCrowded(name, own) && !(xLevels && yLevels) ? 0.5 : 0;
    const slots = isDodged ? colourLevels.length : 1;
    const getSlot = (row) => (isDodged ? (Math.max(colourLevels.indexOf(row[colour]), 0) + 0.5) / slots - 0.5 : 0);
    // Joined rows share their offset, so that the lines show only the change in value.
    const offsets = d3.scaleOrdinal(d3.range(rows.length).map((index) => ((index * 0.618034) % 1) - 0.5));
    const rowIndices = new Map(rows.map((row, index) => [row, index]));
    const getOffset = (row) => offsets(join && row[join] !== null ? row[join] : rowIndices.get(row));
    return (row) => indices.get(row[name]) + 0.6 * getSlot(row) + (jitter / slots) * getOffset(row);
  };
  const position = { x: createAccessor(x, xLevels), y: createAccessor(y, yLevels) };
  const paint = colour ? (row) => row[colour] : OKABE_ITO[0];
  const marginLeft = yLevels ? measureLabels(yLevels) + 14 : 48;
  width ??= Math.min(getAvailableWidth() - 180, marginLeft + (xLevels ? Math.max(360, 60 * xLevels.length) : 420));
  const [xAxis, marginBottom] = xLevels ? configureLabelAxis(xLevels, (width - marginLeft - 20) / xLevels.length) : [{}, 40];
  const configureScale = (own) => (own ? { domain: [-0.5, own.length - 0.5], ticks: d3.range(own.length) } : { inset: 8 });
  const rowHeight = 18 * (interval && colourLevels ? Math.min(colourLevels.length, 3) : 1);
  const medians = hasMedians && xLevels && d3.rollups(rows, (group) => d3.median(group, (row) => row[y]), (row) => xLevels.indexOf(row[x]));
  const peak = isSigned && d3.max(rows, (row) => Math.abs(row[colour]));
  const marks = [
    rule != null && Plot.ruleX([rule], { stroke: "#999" }),
    join && Plot.line(rows.filter((row) => row[join] !== null).sort((a, b) => position.x(a) - position.x(b)), { ...position, z: (row) => row[join], stroke: "#BBB", strokeWidth: 1 }),
    interval && Plot.ruleY(rows, { y: position.y, x1: (row) => row[interval[0]], x2: (row) => row[interval[1]], stroke: paint, strokeWidth: 1.5 }),
    Plot.dot(rows, { ...position, fill: paint, r: xLevels && yLevels ? 6 : rows.length > 300 ? 2 : 3.5, ariaLabel: formatRow, ...(isSigned && { stroke: "#777", strokeWidth: 0.5 }) }),
    medians && Plot.ruleY(medians, { y: ([, median]) => median, x1: ([index]) => index - 0.35, x2: ([index]) => index + 0.35, strokeWidth: 1.5 }),
    title && Plot.text([title], { frameAnchor: "top", lineAnchor: "bottom", dx: -12, dy: -6, lineWidth: 15, fontWeight: "bold" }),
    Plot.tip(rows, Plot.pointer({ ...position, title: formatRow, lineWidth: 40 })),
  ];
  const marginTop = title ? 44 : 12;
  const svg = createPlot({
    width, marginLeft, marginBottom, marginTop,
    height: marginTop + marginBottom + (height ?? (yLevels ? rowHeight * yLevels.length : 260)),
    x: { type: "linear", label: truncateLabel(x), labelAnchor: "center", labelArrow: "none", ...configureScale(xLevels), ...xAxis },
    y: { type: "linear", label: yLevels ? null : truncateLabel(y), labelAnchor: "center", labelArrow: "none", reverse: Boolean(yLevels), ...configureScale(yLevels), tickFormat: yLevels ? createTickFormat(yLevels) : undefined },
    color: colour ? (scale ?? (isSigned ? { type: "linear", scheme: "burd", domain: [-peak, peak] } : configureColour(colourLevels))) : undefined,
    marks,
  });
  return [colour && !scale ? appendLegend(svg, colour) : svg, () => rows];
}

function drawPointChart({ columns, ...encoding }) {
  const entries = Object.entries(columns);
  return drawPoints(entries[0][1].map((_, index) => Object.fromEntries(entries.map(([name, values]) => [name, values[index]]))), encoding);
}

// A leading apostrophe keeps a spreadsheet from evaluating a label as a formula.
function formatTsv(rows) {
  const escapeCell = (value) => (typeof value === "string" && /^([\t\r]|\s*[-=+@])/.test(value) ? `'${value}` : value);
  return d3.tsvFormatRows([Object.keys(rows[0] ?? {}), ...rows.map(Object.values)].map((cells) => cells.map(escapeCell)));
}

function showChart(figure, [svg, getRows], name = figure.closest("[data-factor]")?.dataset.factor) {
  const toUrl = (text, type) => URL.createObjectURL(new Blob([text], { type }));
  figure.querySelector(".wide").replaceChildren(svg);
  setDownloadLinks(figure, {
    svg: () => toUrl(new XMLSerializer().serializeToString(svg), "image/svg+xml"),
    tsv: () => toUrl(`${formatTsv(getRows())}\n`, "text/tab-separated-values"),
  }, name);
}

const readChartData = (figure) => JSON.parse(figure.querySelector("script").textContent);

// A chart is drawn when it nears the viewport or, one by one, after loading, so that the page of a large model opens at once.
const pendingCharts = new Set(document.querySelectorAll("[data-chart=heatmap], [data-chart=points]"));
function drawPendingChart(figure) {
  if (pendingCharts.delete(figure)) showChart(figure, (figure.dataset.chart === "heatmap" ? drawHeatmap : drawPointChart)(readChartData(figure)));
}
const chartObserver = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && drawPendingChart(entry.target)),
  { rootMargin: "200px" },
);
pendingCharts.forEach((figure) => chartObserver.observe(figure));
function drawNextChart() {
  const figure = pendingCharts.values().find((figure) => figure.checkVisibility());
  if (figure) drawPendingChart(figure), setTimeout(drawNextChart, 20);
}
addEventListener("load", () => setTimeout(drawNextChart, 200));
addEventListener("beforeprint", () => pendingCharts.forEach((figure) => figure.checkVisibility() && drawPendingChart(figure)));
