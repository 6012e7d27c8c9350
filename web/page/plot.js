// Output error against bits per weight.
const [LEFT, RIGHT, TOP, BOTTOM] = [60, 710, 12, 272];
const [FEWEST, MOST] = [4, 9.5];
const LINE = 14;

export function plot(svg, rows) {
  const add = (name, attributes, text = "") => {
    const element = svg.appendChild(document.createElementNS(svg.namespaceURI, name));
    for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
    element.textContent = text;
  };
  const points = rows.filter((row) => row.bits_per_weight <= MOST);
  const top = 2 * Math.ceil(Math.max(2, ...points.map((row) => 100 * row.output_error + 0.5)) / 2);
  const x = (bits) => LEFT + ((RIGHT - LEFT) * (bits - FEWEST)) / (MOST - FEWEST);
  const y = (percent) => BOTTOM - ((BOTTOM - TOP) * percent) / top;

  svg.replaceChildren();
  for (let percent = 0; percent <= top; percent += 2) {
    add("line", { x1: LEFT, x2: RIGHT, y1: y(percent), y2: y(percent) });
    add("text", { x: LEFT - 8, y: y(percent) + 4, "text-anchor": "end" }, `${percent}%`);
  }
  for (let bits = FEWEST; bits <= MOST; bits++) {
    add("text", { x: x(bits), y: BOTTOM + 18, "text-anchor": "middle" }, bits);
  }
  add("text", { x: (LEFT + RIGHT) / 2, y: BOTTOM + 40, "text-anchor": "middle" }, "bits per weight");
  const turned = `translate(12 ${(TOP + BOTTOM) / 2}) rotate(-90)`;
  add("text", { transform: turned, "text-anchor": "middle" }, "output error");

  // Schemes that fall on one spot share it, and their names are stacked.
  const spots = [];
  for (const row of points) {
    const [cx, cy] = [x(row.bits_per_weight), y(100 * row.output_error)];
    add("circle", { cx, cy, r: 4.5 });
    const spot = spots.find((it) => Math.hypot(it.cx - cx, it.cy - cy) < 8);
    if (spot) spot.names.push(row.scheme);
    else spots.push({ cx, cy, names: [row.scheme] });
  }
  for (const { cx, cy, names } of spots) {
    const crowded = spots.some((it) => it.cx > cx && it.cx < cx + 90 && Math.abs(it.cy - cy) < 30);
    const side = crowded ? { x: cx - 10, "text-anchor": "end" } : { x: cx + 10 };
    const first = cy + 4 - (LINE * (names.length - 1)) / 2;
    names.forEach((name, index) => add("text", { ...side, y: first + LINE * index }, name));
  }
}
