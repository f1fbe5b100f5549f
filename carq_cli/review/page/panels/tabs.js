// The tabs that choose the side panel's list.

import { state, updateState, watchState } from "../state/store.js";
import { $ } from "../util/dom.js";

const tabs = [...document.querySelectorAll("[role=tab]")];

for (const tab of tabs) tab.onclick = () => updateState({ tab: tab.value });

watchState(["tab"], () => {
  for (const tab of tabs) {
    tab.ariaSelected = tab.value === state.tab;
    $(tab.value).hidden = tab.value !== state.tab;
  }
});
