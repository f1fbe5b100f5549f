// Notices that are displayed over the image.

import { $, createElement, createSpan } from "../util/dom.js";
import { createIconButton } from "../util/icons.js";

const NOTICE_DURATION_MS = 3500;
const MAX_NOTICE_COUNT = 3;

/**
 * Show `text`, in place of the previous notice unless that one is persistent.
 *
 * A `persistent` notice stays until it is closed. `action` is a button or a link to show in it.
 */
export function showNotice(text, { persistent = false, action = null, className = "" } = {}) {
  const notice = createElement(
    "div",
    { className: `notice card ${className}` },
    createSpan("", text),
  );
  const onclick = () => notice.remove();
  if (action) notice.appendChild(action).addEventListener("click", onclick);
  if (persistent) notice.append(createIconButton("close", "Close", { onclick }));
  else setTimeout(onclick, NOTICE_DURATION_MS);
  const keptNotices = [...$("notices").children].filter(
    (each) => each.querySelector("button") && each.firstChild.textContent !== text,
  );
  $("notices").replaceChildren(...[...keptNotices, notice].slice(-MAX_NOTICE_COUNT));
}

export const showError = ({ message }, action = null) =>
  showNotice(message, { persistent: true, action, className: "error" });
