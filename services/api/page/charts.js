// A grid of charts. A chart is {title, lines: [{label, steps, values, colour?}]}, and is left out while it has no line.

import { el, number } from "./dom.js";

export const COLOURS = ["#3b82f6", "#f59e0b", "#10b981", "#ec4899", "#8b5cf6", "#06b6d4", "#ef4444", "#84cc16"];
const HEIGHT = 170;
const STEP_TICKS = Array.from({ length: 8 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();
const token = (name) => getComputedStyle(document.body).getPropertyValue(name);

export function line(columns, name, label = name) {
  return columns[name] ? [{ label, steps: columns.step, values: columns[name] }] : [];
}

// A line for each metric that matches, labelled by the pattern's groups.
export function linesLike(columns, pattern) {
  return Object.keys(columns).flatMap((name) => {
    const match = name.match(pattern);
    return match ? line(columns, name, match.slice(1).filter(Boolean).join(" ")) : [];
  });
}

// Shades the steps from which the run went wrong.
function shade(plot, from) {
  if (from == null) return;
  const { left, top, width, height } = plot.bbox;
  const start = Math.max(plot.valToPos(from, "x", true), left);
  plot.ctx.fillStyle = "#ef444418";
  plot.ctx.fillRect(start, top, Math.max(left + width - start, 0), height);
}

function create(chart, card, marks) {
  const axis = { stroke: token("--soft"), grid: { stroke: token("--line"), width: 1 }, ticks: { show: false } };
  const series = chart.lines.map(({ label, colour }, index) => ({
    label,
    stroke: colour ?? COLOURS[index % COLOURS.length],
    width: 1.75,
    spanGaps: true,
    points: { show: (plot) => plot.data[0].length < 13, size: 6 },
    value: (plot, value, at, row) => number(row == null ? plot.data[at].findLast((each) => each != null) : value),
  }));
  const options = {
    width: card.clientWidth - 28,
    height: HEIGHT,
    scales: { x: { time: false } },
    axes: [
      { ...axis, incrs: STEP_TICKS, size: 28 },
      { ...axis, values: (_, ticks) => ticks.map(number), size: 52 },
    ],
    series: [{ label: "step", value: (plot, value) => value ?? plot.data[0].at(-1) }, ...series],
    cursor: { y: false, sync: { key: "steps" } },
    hooks: { drawClear: [(plot) => shade(plot, marks.badFrom)] },
  };
  return new uPlot(options, null, card);
}

export function chartGrid() {
  const node = el("div.grid");
  const drawn = new Map();
  const marks = {};
  const resize = new ResizeObserver(() => {
    for (const { card, plot } of drawn.values()) {
      if (node.isConnected) plot.setSize({ width: card.clientWidth - 28, height: HEIGHT });
      else plot.destroy();
    }
    if (!node.isConnected) resize.disconnect();
  });
  resize.observe(node);

  function draw(charts, badFrom = null) {
    marks.badFrom = badFrom;
    const wanted = charts.filter((chart) => chart.lines.length);
    const shape = JSON.stringify(wanted.map((chart) => [chart.title, chart.lines.map((each) => each.label)]));
    if (shape !== marks.shape) {
      marks.shape = shape;
      drawn.forEach(({ plot }) => plot.destroy());
      drawn.clear();
      const cards = wanted.map((chart) => el("figure.card", el("figcaption", chart.title)));
      node.replaceChildren(...cards);
      wanted.forEach((chart, at) => drawn.set(chart.title, { card: cards[at], plot: create(chart, cards[at], marks) }));
    }
    for (const chart of wanted) {
      const { plot } = drawn.get(chart.title);
      const [steps, { min, max }] = [plot.data?.[0] ?? [], plot.scales.x];
      const zoomed = steps.length > 1 && (min > steps[0] || max < steps.at(-1));
      plot.setData(uPlot.join(chart.lines.map((each) => [each.steps, each.values])), !zoomed);
      if (zoomed) plot.redraw();
    }
  }
  return { node, draw };
}
