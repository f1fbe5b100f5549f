// Line icons on a grid of 16 by 16.

import { createElement } from "./dom.js";

const ICON_PATHS = {
  back: "M4 3.5v9M12 3.5 6.5 8l5.5 4.5z",
  brush: "M13.5 2.5 7 9l1.5 1.5L14 3zM6.5 9.5c-2.5 0-2 2.5-4 3.5 3 1 5.5 0 5.5-2",
  check: "m3 8.5 3.2 3.2L13 4.5",
  close: "m4 4 8 8m0-8-8 8",
  eraser: "M6 13.5 2 9.5l7-7L14 7.5l-6 6zM5 6.5l5 5M8 13.5h6",
  export: "M8 10V2M5 5l3-3 3 3M2.5 9.5v4h11v-4",
  eye: "M1.5 8C4.5 2.3 11.5 2.3 14.5 8c-3 5.7-10 5.7-13 0zM8 6a2 2 0 1 0 0 4 2 2 0 0 0 0-4",
  eyeOff: "M1.5 8C4.5 2.3 11.5 2.3 14.5 8c-3 5.7-10 5.7-13 0zM2.5 13.5l11-11",
  forward: "M12 3.5v9M4 3.5 9.5 8 4 12.5z",
  keys: "M1.5 4h13v8.5h-13zM4.5 6.8h.01M8 6.8h.01M11.5 6.8h.01M5 10h6",
  lock: "M3.5 7.5h9v6h-9zM5.5 7.5V5a2.5 2.5 0 0 1 5 0v2.5",
  lower: "M8 2v8M5 7l3 3 3-3M3 13.5h10",
  minus: "M3.5 8h9",
  pause: "M4.5 3.5h1.5v9H4.5zM10 3.5h1.5v9H10z",
  play: "M5.5 3.5 12.5 8l-7 4.5z",
  plus: "M3.5 8h9M8 3.5v9",
  polygon: "M3 4.5 10 2l4 6-4.5 6L2 11.5z",
  raise: "M8 14V6M5 9l3-3 3 3M3 2.5h10",
  redo: "m10.5 3 3 3-3 3m3-3H6a3.5 3.5 0 0 0 0 7h3",
  sidebar: "M2 3h12v10H2zM6 3v10",
  sliders: "M2 5h6m3 0h3M2 11h3m3 0h6M9.5 3v4m-3 2v4",
  sparkle: "M8 1.5 9.7 6.3 14.5 8 9.7 9.7 8 14.5 6.3 9.7 1.5 8l4.8-1.7z",
  spread: "M1.5 8h13M4.5 5l-3 3 3 3m7-6 3 3-3 3",
  target: "M8 3.5a4.5 4.5 0 1 0 0 9 4.5 4.5 0 0 0 0-9M8 1v4m0 6v4M1 8h4m6 0h4",
  trash: "M2.5 4.5h11M6 4.5v-2h4v2M4 4.5l.7 9h6.6l.7-9",
  undo: "m5.5 3-3 3 3 3m-3-3H10a3.5 3.5 0 0 1 0 7H7",
  unlock: "M3.5 7.5h9v6h-9zM5.5 7.5V5a2.5 2.5 0 0 1 4.8-1",
};

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** Insert icon `name` at the start of `button`, replacing its current icon. */
export function setIcon(button, name) {
  const icon = document.createElementNS(SVG_NAMESPACE, "svg");
  icon.setAttribute("viewBox", "0 0 16 16");
  icon.ariaHidden = "true";
  icon
    .appendChild(document.createElementNS(SVG_NAMESPACE, "path"))
    .setAttribute("d", ICON_PATHS[name]);
  button.querySelector("svg")?.remove();
  button.prepend(icon);
  return button;
}

/** Create a button that shows icon `name`, with `title` as its tooltip and accessible name. */
export const createIconButton = (name, title, properties) =>
  setIcon(
    createElement("button", {
      type: "button",
      className: "icon",
      title,
      ariaLabel: title,
      ...properties,
    }),
    name,
  );
