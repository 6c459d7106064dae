// Draws messages and the list of chats.

import { thumbnail } from "./images.js";
import { element, renderMarkdown } from "./markdown.js";

const ENDINGS = { length: "reached the token limit", stopped: "stopped" };

const button = (label, properties) => element("button", { type: "button", ...properties }, [label]);

export function userMessage(message) {
  const images = element("div", { className: "images" }, (message.images ?? []).map(thumbnail));
  return element("article", { className: "user" }, [images, message.content]);
}

/** An answer, which is drawn again each time that it grows. */
export class AnswerView {
  constructor(message, onRetry) {
    this.message = message;
    this.summary = element("summary");
    this.thought = element("div", { className: "markdown" });
    this.details = element("details", { className: "thought" }, [this.summary, this.thought]);
    this.text = element("div", { className: "markdown answer" });
    this.error = element("p", { className: "error" });
    this.stats = element("span", { className: "stats" });
    this.actions = element("span", { className: "actions" }, [
      button("Copy", { onclick: (event) => copy(message.content, event.target) }),
      button("Retry", { className: "retry", onclick: onRetry }),
    ]);
    const footer = element("footer", {}, [this.stats, this.actions]);
    const parts = [this.details, this.text, this.error, footer];
    this.node = element("article", { className: "assistant" }, parts);
    this.node.addEventListener("click", ({ target }) => {
      const code = target.matches(".copy") && target.closest(".code").querySelector("code");
      if (code) copy(code.textContent, target);
    });
  }

  draw(isStreaming) {
    const { content, reasoning, error } = this.message;
    this.node.ariaBusy = String(isStreaming);
    this.details.hidden = !reasoning;
    this.summary.textContent = isStreaming && !content ? "Thinking…" : "Thoughts";
    update(this.thought, renderMarkdown(reasoning ?? ""));
    update(this.text, renderMarkdown(content));
    this.error.hidden = !error;
    this.error.textContent = error ?? "";
    this.stats.textContent = describe(this.message);
    this.actions.hidden = isStreaming;
  }
}

/** Blocks that have not changed stay in place, so that a selection or a click in them survives. */
function update(parent, nodes) {
  const old = [...parent.children];
  let same = 0;
  while (same < nodes.length && nodes[same].isEqualNode(old[same])) same++;
  for (const node of old.slice(same)) node.remove();
  for (const node of nodes.slice(same)) parent.append(node);
}

function describe({ tokens, seconds, ending }) {
  const count = tokens && `${tokens} ${tokens === 1 ? "token" : "tokens"}`;
  // The time runs from the first token, so it leaves out the queue and the prompt.
  const rate = tokens > 1 && seconds > 0 && `${((tokens - 1) / seconds).toFixed(1)} tokens/s`;
  return [count, rate, ENDINGS[ending]].filter(Boolean).join(" · ");
}

async function copy(text, source) {
  // The clipboard's API exists only for HTTPS and localhost.
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    const holder = element("textarea", { value: text });
    source.after(holder);
    holder.select();
    document.execCommand("copy");
    holder.remove();
  }
  source.textContent = "Copied";
  setTimeout(() => (source.textContent = "Copy"), 1500);
}

export function chatEntry(chat, isCurrent, onOpen, onDelete) {
  const title = chat.messages[0].content.slice(0, 100) || "An image";
  return element("li", { ariaCurrent: String(isCurrent) }, [
    button(title, { className: "title", title, onclick: onOpen }),
    button("×", { className: "delete", ariaLabel: `Delete: ${title}`, onclick: onDelete }),
  ]);
}
