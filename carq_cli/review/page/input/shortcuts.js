// The notation of shortcuts, such as "Ctrl+Shift+Z".

const KEY_SYMBOLS = {
  ArrowDown: "↓",
  ArrowLeft: "←",
  ArrowRight: "→",
  ArrowUp: "↑",
  Backspace: "⌫",
  Ctrl: navigator.userAgent.includes("Mac") ? "⌘" : "Ctrl",
  Delete: "Del",
  Escape: "Esc",
  PageDown: "PgDn",
  PageUp: "PgUp",
};

export const formatShortcut = (keys) =>
  keys.replace(/\+(?=.)/g, " ").replace(/\w+/g, (key) => KEY_SYMBOLS[key] ?? key);

/** Return a key event's shortcut in the notation of commands.js. Symbols ignore Shift and Alt. */
export function getShortcut({ key, code, ctrlKey, metaKey, shiftKey, altKey }) {
  let name = key === " " ? "Space" : key.replace(/^.$/, (letter) => letter.toUpperCase());
  // On a non-Latin layout, use the Latin letter of the physical key.
  if (/^[^ -~]$/.test(name) && code.startsWith("Key")) name = code.slice(3);
  const control = (ctrlKey || metaKey) && !altKey ? "Ctrl+" : "";
  if (!/^[A-Z]/.test(name)) return control + name;
  return `${control}${altKey ? "Alt+" : ""}${shiftKey ? "Shift+" : ""}${name}`;
}
