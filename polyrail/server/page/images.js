// Holds the images that the next message will have.

import { element } from "./markdown.js";

/** Larger images are scaled down to this, so that several fit in the browser's storage. */
const LONGEST_SIDE = 1536;

export class Attachments {
  constructor(list) {
    this.list = list;
    this.urls = [];
  }

  /** Throws if the browser cannot decode the file. */
  async add(file) {
    this.urls.push(await asDataUrl(file));
    this.draw();
  }

  take() {
    const urls = this.urls.splice(0);
    this.draw();
    return urls;
  }

  draw() {
    const entries = this.urls.map((url, index) => {
      const onclick = () => {
        this.urls.splice(index, 1);
        this.draw();
      };
      const ariaLabel = `Remove image ${index + 1}`;
      const remove = element("button", { type: "button", ariaLabel, onclick }, ["×"]);
      return element("li", {}, [thumbnail(url, index), remove]);
    });
    this.list.replaceChildren(...entries);
  }
}

export const thumbnail = (src, index) => element("img", { src, alt: `Image ${index + 1}` });

/** A message's content, as the API takes it. */
export function contentOf({ content, images }) {
  if (!images?.length) return content;
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return content ? [...parts, { type: "text", text: content }] : parts;
}

async function asDataUrl(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // JPEG has no transparency.
  context.fillRect(0, 0, width, height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();
  return canvas.toDataURL("image/jpeg", 0.9);
}
