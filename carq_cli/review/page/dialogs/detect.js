// The dialog that finds objects automatically.

import { enqueueCommand } from "../client/queue.js";
import { $, handleDialogSubmit } from "../util/dom.js";

export const openDetectDialog = () => $("detect-dialog").showModal();

handleDialogSubmit($("detect-dialog"), ({ task }) =>
  enqueueCommand({ type: "Detect", task: task.value }),
);
