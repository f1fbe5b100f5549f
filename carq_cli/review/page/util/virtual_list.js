// A scrolling list that renders only its visible rows, so that its length costs nothing.

import { createElement } from "./dom.js";

export class VirtualList {
  items = [];
  #content = createElement("div", { className: "list-content", role: "list" });
  /** The rendered rows by item index */
  #rows = new Map();

  /** Fill `scroller` with the element `createRow(item)`, `rowHeight` pixels tall, for each item. */
  constructor(scroller, rowHeight, createRow) {
    Object.assign(this, { scroller, rowHeight, createRow });
    scroller.append(this.#content);
    scroller.style.setProperty("--row-height", `${rowHeight}px`);
    scroller.addEventListener("scroll", () => this.render());
    new ResizeObserver(() => this.render()).observe(scroller);
  }

  setItems(items) {
    this.items = items;
    this.#content.style.height = `${items.length * this.rowHeight}px`;
    this.render();
  }

  /** Return the index of the first visible item, and the index after the last. */
  getVisibleRange() {
    const { scrollTop, clientHeight } = this.scroller;
    const end = Math.ceil((scrollTop + clientHeight) / this.rowHeight);
    return [Math.floor(scrollTop / this.rowHeight), Math.min(end, this.items.length)];
  }

  /** Update the visible rows. An unchanged row keeps its element, and so its focus and input. */
  render() {
    const [start, end] = this.getVisibleRange();
    const previousRows = this.#rows;
    this.#rows = new Map();
    for (let index = start; index < end; index++) {
      const row = this.createRow(this.items[index]);
      row.classList.add("list-row");
      row.role = "listitem";
      row.style.top = `${index * this.rowHeight}px`;
      const previousRow = previousRows.get(index);
      this.#rows.set(index, previousRow?.isEqualNode(row) ? previousRow : row);
    }
    for (const [index, row] of previousRows) if (this.#rows.get(index) !== row) row.remove();
    let nextRow = this.#content.firstChild;
    for (const row of this.#rows.values()) {
      if (row === nextRow) nextRow = row.nextSibling;
      else this.#content.insertBefore(row, nextRow);
    }
  }

  /** Call `listener(item, event)` for each event of `type` in a row. */
  addItemListener(type, listener) {
    this.scroller.addEventListener(type, (event) => {
      const [index] = [...this.#rows].find(([, row]) => row.contains(event.target)) ?? [];
      if (index !== undefined) listener(this.items[index], event);
    });
  }

  /** Center the first item that satisfies `predicate`, unless it is already fully visible. */
  scrollToItem(predicate) {
    const top = this.items.findIndex(predicate) * this.rowHeight;
    const { scrollTop, clientHeight } = this.scroller;
    const maxOffset = clientHeight - this.rowHeight;
    if (top < 0 || (scrollTop <= top && top <= scrollTop + maxOffset)) return;
    this.scroller.scrollTop = top - maxOffset / 2;
    this.render();
  }
}
