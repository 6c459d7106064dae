// Keeps the chats and the settings in the browser. Each chat has an entry of its own, so that two
// tabs do not overwrite each other's.

const SETTINGS = "polyrail.settings";
const CHAT = "polyrail.chat.";

function read(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

export const loadSettings = () => read(SETTINGS) ?? {};

export const saveSettings = (settings) => localStorage.setItem(SETTINGS, JSON.stringify(settings));

export const loadChat = (id) => read(CHAT + id);

/** Returns every chat, newest first. */
export function loadChats() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(CHAT));
  const chats = keys.map(read).filter((chat) => chat?.messages?.length);
  return chats.sort((a, b) => b.updated - a.updated);
}

/** Throws if the browser's storage is full. */
export function saveChat(chat) {
  localStorage.setItem(CHAT + chat.id, JSON.stringify({ ...chat, updated: Date.now() }));
}

export const deleteChat = (id) => localStorage.removeItem(CHAT + id);
