// DOM helpers. Text is inserted only as text nodes, so a name is never parsed as markup.

export const $ = (id) => document.getElementById(id);

/** Create a `tag` element with `properties`. String `children` become text nodes. */
export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const createSpan = (className, ...children) =>
  createElement("span", { className }, ...children);

export function createSwatch(color) {
  const element = createSpan("swatch");
  element.style.setProperty("--color", color);
  return element;
}

export function focusInput(input) {
  input.focus();
  input.select();
}

/** Call `onSubmit(fields, submitter)` when `form` is submitted, and return focus to the page. */
export function handleSubmit(form, onSubmit) {
  form.onsubmit = (event) => {
    event.preventDefault();
    onSubmit(form.elements, event.submitter);
    document.activeElement.blur();
  };
}

/** Call `onSubmit(fields, submitter)` when `dialog` is submitted, except by its Cancel button. */
export function handleDialogSubmit(dialog, onSubmit) {
  dialog.onsubmit = ({ target, submitter }) => {
    if (!submitter.formNoValidate) onSubmit(target.elements, submitter);
  };
}

/** Capture the pointer of `downEvent`. Call `onMove`, then `onEnd` however the drag ends. */
export function trackDrag(downEvent, onMove, onEnd = () => {}) {
  const target = downEvent.currentTarget;
  const controller = new AbortController();
  const { signal } = controller;
  const endDrag = () => {
    controller.abort();
    onEnd();
  };
  target.setPointerCapture(downEvent.pointerId);
  target.addEventListener("pointermove", onMove, { signal });
  for (const type of ["pointerup", "pointercancel", "lostpointercapture"]) {
    target.addEventListener(type, endDrag, { signal });
  }
}
