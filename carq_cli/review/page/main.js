// The entry point. Each module subscribes to the state when it is imported.

import "./state/derived.js";
import "./client/frames.js";
import "./dialogs/keys.js";
import "./input/buttons.js";
import "./input/keys.js";
import "./panels/classes.js";
import "./panels/frame_objects.js";
import "./panels/header.js";
import "./panels/history.js";
import "./panels/tabs.js";
import "./stage/overlay.js";
import "./stage/pointer.js";
import "./stage/scene.js";
import { runSyncLoop } from "./client/sync.js";

runSyncLoop();
