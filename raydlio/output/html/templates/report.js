"use strict";
// A figure names its colours as the style sheet's variables, so that it follows the theme.
const themed = (_, value) =>
  typeof value === "string" && /^var\(--[a-z0-9]+\)$/.test(value)
    ? getComputedStyle(document.body).getPropertyValue(value.slice(4, -1)).trim() || value
    : value;

const TEMPLATE = JSON.stringify({
  layout: {
    paper_bgcolor: "var(--card)",
    plot_bgcolor: "var(--card)",
    font: { family: "system-ui, sans-serif", size: 12, color: "var(--muted)" },
    margin: { l: 8, r: 8, t: 28, b: 8 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    hoverlabel: { bgcolor: "var(--card)", bordercolor: "var(--line)", font: { color: "var(--ink)" } },
    xaxis: { automargin: true, gridcolor: "var(--grid)", zeroline: false, title: { standoff: 8 } },
    yaxis: { automargin: true, gridcolor: "var(--grid)", zeroline: false, title: { standoff: 8 } },
  },
});

const printing = matchMedia("print");
const PRINTED_WIDTH = 640; // A page's width is not known until after the charts are drawn.
const CHARTS = [...document.querySelectorAll(".chart")];
const figureOf = (chart) => JSON.parse(chart.nextElementSibling.textContent, themed);
const isFolded = (chart) => chart.closest("details:not([open])");

// The time charts of one result have the same `clock`, and so the same range: `whole`, or `zoom`.
const clocks = new Map();

function clockOf(figure) {
  const key = figure.layout.meta?.clock;
  if (key === undefined) return null;
  if (!clocks.has(key)) {
    const own = CHARTS.map((chart) => [chart, figureOf(chart)]).filter(([, each]) => each.layout.meta?.clock === key);
    const times = own
      .flatMap(([, { data, layout }]) => [...data.flatMap((trace) => trace.x), ...(layout.shapes ?? []).flatMap((s) => [s.x0, s.x1])])
      .filter((time) => time !== null)
      .sort((a, b) => (a > b) - (a < b));
    clocks.set(key, { charts: own.map(([chart]) => chart), whole: padded(times[0], times.at(-1)), zoom: null });
  }
  return clocks.get(key);
}

// With room for half of a bar at each end. A time of day has no zone, so UTC stands in for it.
function padded(...ends) {
  const isDate = typeof ends[0] === "string";
  const [first, last] = ends.map((end) => (isDate ? Date.parse(`${end.replace(" ", "T")}Z`) : end));
  const room = (last - first) / 80 || 1;
  return [first - room, last + room].map((end) => (isDate ? new Date(end).toISOString().slice(0, -1).replace("T", " ") : end));
}

function share(clock, zoom) {
  clock.zoom = zoom;
  draw(clock.charts.filter((chart) => !isFolded(chart)));
}

function follow(chart, clock) {
  chart.on("plotly_relayout", (change) => {
    if (Object.keys(change).some((key) => /^xaxis\.(auto)?range/.test(key))) share(clock, [...chart.layout.xaxis.range]);
  });
  chart.on("plotly_doubleclick", () => share(clock, null));
}

function draw(charts, isPrinted = printing.matches) {
  for (const chart of charts) {
    const figure = figureOf(chart);
    const [clock, isNew] = [clockOf(figure), !chart.layout];
    const layout = { ...figure.layout, width: isPrinted ? PRINTED_WIDTH : undefined, template: JSON.parse(TEMPLATE, themed) };
    const config = { responsive: true, displaylogo: false, showTips: false, modeBarButtons: [["resetScale2d", "toImage"]] };
    if (clock) {
      layout.xaxis = { ...layout.xaxis, range: [...((!isPrinted && clock.zoom) || clock.whole)] };
      layout.yaxis = { ...layout.yaxis, fixedrange: true };
      const reset = { name: "Reset axes", icon: Plotly.Icons.home, click: () => share(clock, null) };
      Object.assign(config, { doubleClick: false, modeBarButtons: [[reset, "toImage"]] });
    }
    Plotly.react(chart, figure.data, layout, config);
    if (clock && isNew) follow(chart, clock);
  }
}

const drawOpen = (charts = CHARTS) => draw(charts.filter((chart) => !isFolded(chart)));

for (const chart of CHARTS) {
  // plotly would take a swipe for a zoom. A tap still reaches it, as the mouse's events.
  for (const type of ["touchstart", "touchmove", "touchend"]) {
    chart.addEventListener(type, (event) => event.stopPropagation(), { capture: true, passive: true });
  }
}
// `toggle` does not bubble, and comes too late for printing.
document.addEventListener("toggle", (event) => drawOpen(CHARTS.filter((chart) => event.target.contains(chart))), true);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawOpen());
printing.addEventListener("change", () => (printing.matches ? draw(CHARTS) : drawOpen()));
addEventListener("beforeprint", () => draw(CHARTS, true));
addEventListener("afterprint", () => drawOpen());
drawOpen();
