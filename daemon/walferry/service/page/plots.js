// The small plots of the lag and the rate.

const PLOT_WIDTH = 300;
const PLOT_HEIGHT = 60;

// Each point is its age in seconds and its value, the oldest first. An unknown value is null, and leaves a gap.
function drawPlot(card, points, longestSeconds, format) {
  const oldest = points[0]?.[0] ?? 0;
  const span = Math.min(longestSeconds, Math.max(1, Math.ceil(oldest / 60)) * 60);
  const shown = points.filter(([age]) => age <= span);
  const peak = Math.max(0, ...shown.map(([, value]) => value));
  const top = Math.max(peak, 1); // a lag of milliseconds should look like none
  const x = (age) => (PLOT_WIDTH * (1 - age / span)).toFixed(1);
  const y = (value) => (PLOT_HEIGHT * (1 - (0.92 * value) / top)).toFixed(1);
  const stretches = [[]];
  for (const point of shown) {
    if (point[1] === null) stretches.push([]);
    else stretches.at(-1).push(point);
  }
  const known = stretches.filter((stretch) => stretch.length);
  const line = (stretch) => `M${stretch.map(([age, value]) => `${x(age)} ${y(value)}`).join("L")}`;
  const area = (stretch) => `${line(stretch)}V${PLOT_HEIGHT}H${x(stretch[0][0])}Z`;

  find(".line", card).setAttribute("d", known.map(line).join(""));
  find(".area", card).setAttribute("d", known.map(area).join(""));
  setText(find(".span", card), `${span / 60} min ago`);
  setText(find(".peak", card), `peak ${format(peak)}`);
  const label = `${find("h2", card).textContent} over the last ${span / 60} min, with a peak of ${format(peak)}`;
  find(".plot", card).setAttribute("aria-label", label);
}
