"use strict";
// Building elements and axes. Text goes in as text nodes, never as markup.

function populateNode(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const createElement = (tag, attributes = {}, ...children) =>
  populateNode(document.createElement(tag), attributes, children);
const createShape = (tag, attributes, ...children) =>
  populateNode(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function createLinearAxis(title, low, high) {
  const rough = (high - low || 0.1) / 5;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / step);
  const steps = Math.max(Math.ceil(high / step) - first, 1);
  const ticks = Array.from({ length: steps + 1 }, (_, i) => (first + i) * step);
  return { title, ticks, toFraction: (value) => (value / step - first) / steps };
}

function createLogAxis(title, low, high) {
  const [from, to] = [Math.log10(low), Math.log10(high)];
  const ticks = [];
  for (let power = Math.floor(from); power <= to; power++) {
    for (const factor of to - from > 3.1 ? [1] : [1, 2, 5]) ticks.push(factor * 10 ** power);
  }
  const toFraction = (value) => (Math.log10(value) - from) / (to - from || 1);
  return { title, ticks: ticks.filter((tick) => tick >= low && tick <= high), toFraction };
}

// Clears `svg`, draws the axes, and returns the functions that turn values into pixels.
function drawAxes(svg, xAxis, yAxis) {
  const { width, height } = svg.getBoundingClientRect();
  const [left, right, top, bottom] = [58, width - 14, 10, height - (xAxis.ticks.length ? 42 : 24)];
  const x = (value) => left + xAxis.toFraction(value) * (right - left);
  const y = (value) => bottom - yAxis.toFraction(value) * (bottom - top);
  const number = (value) => (value + 0).toLocaleString("en", { maximumSignificantDigits: 6 });
  const text = (at, anchor, content) => createShape("text", { ...at, "text-anchor": anchor }, content);
  svg.replaceChildren(
    ...yAxis.ticks.flatMap((tick) => [
      createShape("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      text({ x: left - 8, y: y(tick) + 4 }, "end", number(tick)),
    ]),
    ...xAxis.ticks.flatMap((tick) => [
      createShape("line", { class: "grid", x1: x(tick), x2: x(tick), y1: top, y2: bottom }),
      text({ x: x(tick), y: bottom + 17 }, "middle", number(tick)),
    ]),
    text({ x: (left + right) / 2, y: height - 4 }, "middle", xAxis.title),
    text({ transform: `translate(11 ${(top + bottom) / 2}) rotate(-90)` }, "middle", yAxis.title),
  );
  return { x, y };
}
