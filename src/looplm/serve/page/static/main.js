// The chat page. actions.js changes what is in state.js, and the sidebar, the thread and the composer show it.

import { stopAll } from "./actions.js";
import { startAttachments } from "./attachments.js";
import { startComposer } from "./composer.js";
import { startConnection } from "./connection.js";
import { startSettings } from "./settings.js";
import { startSidebar } from "./sidebar.js";
import { changed } from "./state.js";
import { loadConversations } from "./storage.js";
import { startThread } from "./thread.js";

startSettings();
await loadConversations();
startSidebar();
startThread();
startComposer();
startAttachments();
startConnection();
addEventListener("beforeunload", stopAll);
addEventListener("hashchange", changed);
changed();
