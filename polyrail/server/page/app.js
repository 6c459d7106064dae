// The page's state and controls: the open chat, the answer under way, and the settings.

import { chatModel, streamChat } from "./api.js";
import { Attachments, contentOf } from "./images.js";
import * as storage from "./storage.js";
import { AnswerView, chatEntry, userMessage } from "./view.js";

const NUMBERS = [
  "temperature",
  "max_tokens",
  "top_p",
  "top_k",
  "min_p",
  "repetition_penalty",
  "seed",
];
const NEAR_THE_END = 60;

const byId = (id) => document.getElementById(id);
const [prompt, scroller, dialog] = ["prompt", "scroller", "settings"].map(byId);
const settingsForm = dialog.querySelector("form");
const attachments = new Attachments(byId("attachments"));

let settings = storage.loadSettings();
let chat;
/** The controller that aborts the answer under way, if there is one. */
let running = null;

function notify(text) {
  byId("notice").textContent = text ?? "";
  byId("notice").hidden = !text;
}

function save(what, write) {
  try {
    write();
  } catch {
    notify(`The browser's storage is full or off, so ${what} not saved. Delete an older chat.`);
  }
}

function saveChat(saved) {
  if (!saved.isDeleted) save("this chat was", () => storage.saveChat(saved));
  drawChatList();
}

function openChat(id) {
  running?.abort();
  setRunning(null);
  const newId = Date.now().toString(36) + Math.random().toString(36).slice(2, 6);
  chat = storage.loadChat(id) ?? { id: newId, messages: [] };
  history.replaceState(null, "", `#${chat.id}`);
  document.body.classList.remove("shows-chats");
  drawChat();
  drawChatList();
}

function drawChatList() {
  const entries = storage.loadChats().map((one) => {
    const remove = () => {
      if (!confirm("Delete this chat?")) return;
      storage.deleteChat(one.id);
      if (one.id !== chat.id) return drawChatList();
      chat.isDeleted = true;
      openChat();
    };
    return chatEntry(one, one.id === chat.id, () => openChat(one.id), remove);
  });
  byId("chats").replaceChildren(...entries);
}

function drawChat() {
  byId("welcome").hidden = chat.messages.length > 0;
  byId("messages").replaceChildren();
  for (const message of chat.messages) {
    if (message.role === "user") byId("messages").append(userMessage(message));
    else addAnswer(message).draw(false);
  }
  scroller.scrollTop = scroller.scrollHeight;
}

function addAnswer(message) {
  const view = new AnswerView(message, () => {
    chat.messages.pop();
    answer();
  });
  byId("messages").append(view.node);
  return view;
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

function requestFields() {
  // A question whose answer failed is sent again, but the empty answer is not.
  const said = chat.messages.filter((one) => one.content || one.images?.length);
  const messages = said.map((one) => ({
    role: one.role,
    content: contentOf(one),
    reasoning: one.reasoning,
  }));
  if (settings.system?.trim()) messages.unshift({ role: "system", content: settings.system });
  const numbers = NUMBERS.filter((name) => settings[name]).map((name) => [
    name,
    Number(settings[name]),
  ]);
  return {
    messages,
    ...Object.fromEntries(numbers),
    reasoning_effort: settings.reasoning_effort || null,
  };
}

/** Draws at most once in a frame, and follows the text unless the reader has scrolled up. */
function throttledDrawing(view, isStreaming) {
  let isDue = false;
  return () => {
    if (isDue) return;
    isDue = true;
    requestAnimationFrame(() => {
      isDue = false;
      const follows =
        scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END;
      view.draw(isStreaming());
      if (follows) scroller.scrollTop = scroller.scrollHeight;
    });
  };
}

async function answer() {
  const [asking, fields, controller] = [chat, requestFields(), new AbortController()];
  const message = { role: "assistant", content: "", tokens: 0 };
  notify(null);
  drawChat();
  asking.messages.push(message);
  saveChat(asking);
  setRunning(controller);
  const draw = throttledDrawing(addAnswer(message), () => running === controller);
  draw();
  try {
    let started;
    for await (const chunk of streamChat(fields, settings.key, controller.signal)) {
      const [choice] = chunk.choices;
      if (chunk.usage) message.tokens = chunk.usage.completion_tokens;
      if (!choice || choice.delta.role) continue;
      started ??= performance.now();
      message.content += choice.delta.content ?? "";
      if (choice.delta.reasoning)
        message.reasoning = (message.reasoning ?? "") + choice.delta.reasoning;
      message.tokens += 1; // A chunk usually has one token, and the usage corrects the count.
      message.seconds = (performance.now() - started) / 1000;
      message.ending = choice.finish_reason;
      draw();
    }
  } catch (error) {
    if (controller.signal.aborted) message.ending = "stopped";
    else message.error = explain(error);
  }
  if (running === controller) setRunning(null);
  draw();
  saveChat(asking);
}

function explain(error) {
  if (error.status === 401) showSettings(true);
  return error instanceof TypeError ? "The server cannot be reached." : error.message;
}

async function connect() {
  try {
    const model = await chatModel(settings.key);
    byId("model").textContent = model.id;
    byId("attach").hidden = !model.reads_images;
    notify(null);
  } catch (error) {
    byId("model").textContent = "Not connected";
    const cause = explain(error);
    if (error.status !== 401) notify(cause);
  }
}

function showSettings(needsKey) {
  for (const field of settingsForm.querySelectorAll("[name]"))
    field.value = settings[field.name] ?? "";
  byId("key-needed").hidden = !needsKey;
  dialog.showModal();
  if (needsKey) settingsForm.elements.key.focus();
}

async function attach(files) {
  if (byId("attach").hidden) return notify("This model cannot read images.");
  for (const file of files) {
    await attachments.add(file).catch(() => notify(`${file.name} cannot be read as an image.`));
  }
}

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running || !(prompt.value.trim() || attachments.urls.length)) return;
  chat.messages.push({ role: "user", content: prompt.value, images: attachments.take() });
  prompt.value = "";
  fitPrompt();
  answer();
});
prompt.addEventListener("keydown", (event) => {
  // A phone's keyboard has no Shift-Enter, so there Enter adds a line.
  const sends =
    event.key === "Enter" && !event.shiftKey && !matchMedia("(pointer: coarse)").matches;
  if (!sends || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
prompt.addEventListener("input", fitPrompt);
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = "";
});
prompt.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs copy a picture of the text along with it.
  if (files.length && !types.includes("text/plain")) attach([...files]);
});
addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});
settingsForm.addEventListener("submit", () => {
  settings = Object.fromEntries(new FormData(settingsForm));
  settings.key = settings.key.trim();
  save("the settings were", () => storage.saveSettings(settings));
  connect();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("new-chat").addEventListener("click", () => {
  openChat();
  prompt.focus();
});
byId("show-settings").addEventListener("click", () => showSettings(false));
byId("cancel-settings").addEventListener("click", () => dialog.close());
for (const id of ["show-chats", "backdrop"]) {
  byId(id).addEventListener("click", () => document.body.classList.toggle("shows-chats"));
}
addEventListener("storage", drawChatList);
addEventListener("pagehide", () => running && saveChat(chat));

openChat(location.hash.slice(1));
connect();
