// Turns Markdown into DOM nodes. Text only ever becomes text nodes, so none of it can be HTML, and
// an image becomes a link, so that a model cannot make the browser fetch anything.

const DEEPEST = 12;
const FENCE = /^(\s*)(`{3,}|~{3,})\s*([^\s`]*)[^`]*$/;
const HEADING = /^ {0,3}(#{1,6})\s+(.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const TABLE_DIVIDER = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
// Each span has a limit on its length, or a long text of stray marks would take quadratic time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]|#>-])/,
    /(?<ticks>`{1,3})(?<code>[^]{1,1000}?)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{1,300})\]\((?<target>[^\s()]{1,1000}(?:\([^\s()]*\))?)\)/,
    /(?<address>https?:\/\/[^\s<>]{0,1000}[^\s<>.,;:!?)'"*])/,
    /\*\*(?=\S)(?<strong>.{1,1000}?\*?)\*\*/,
    /~~(?=\S)(?<del>.{1,1000}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?![\s*_])(?<em>.{0,1000}?[^\s\\])\k<mark>(?![\w*])/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);

export function element(tag, properties = {}, children = []) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export function renderMarkdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

// Each reader returns a node and the number of lines that it took, or nothing if the block is not
// of its kind.
const READERS = [codeBlock, heading, rule, quote, list, table];

function blocks(lines, depth) {
  const nodes = [];
  let paragraph = [];
  const endParagraph = () => {
    if (paragraph.length) nodes.push(element("p", {}, inline(paragraph.join("\n"), depth)));
    paragraph = [];
  };
  for (let at = 0; at < lines.length;) {
    let block;
    for (const read of depth < DEEPEST ? READERS : []) block ??= read(lines, at, depth);
    if (block || !lines[at].trim()) endParagraph();
    else paragraph.push(lines[at]);
    if (block) nodes.push(block.node);
    at += block?.length ?? 1;
  }
  endParagraph();
  return nodes;
}

function linesWhile(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end])) end++;
  return lines.slice(start, end);
}

const indentOf = (line) => line.length - line.trimStart().length;
const unindent = (line, width) => line.slice(Math.min(width, indentOf(line)));

function codeBlock(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return;
  const closes = (line) => line.trim().startsWith(fence) && !line.replaceAll(fence[0], "").trim();
  const code = linesWhile(lines, at + 1, (line) => !closes(line));
  const text = code.map((line) => unindent(line, indent.length)).join("\n");
  const copy = element("button", { type: "button", className: "copy" }, ["Copy"]);
  const node = element("figure", { className: "code" }, [
    element("figcaption", {}, [element("span", {}, [language || "text"]), copy]),
    element("pre", {}, [element("code", {}, [text])]),
  ]);
  return { node, length: code.length + 2 };
}

function heading(lines, at, depth) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  if (!marks) return;
  return { node: element(`h${Math.min(marks.length + 1, 6)}`, {}, inline(text, depth)), length: 1 };
}

function rule(lines, at) {
  if (RULE.test(lines[at])) return { node: element("hr"), length: 1 };
}

function quote(lines, at, depth) {
  const quoted = linesWhile(lines, at, (line) => QUOTE.test(line));
  if (!quoted.length) return;
  const inner = quoted.map((line) => line.replace(QUOTE, ""));
  return { node: element("blockquote", {}, blocks(inner, depth + 1)), length: quoted.length };
}

function list(lines, start, depth) {
  const [, indent, firstMark] = ITEM.exec(lines[start]) ?? [];
  if (!firstMark) return;
  const isNumbered = (mark) => /\d/.test(mark);
  const node = isNumbered(firstMark)
    ? element("ol", { start: parseInt(firstMark) })
    : element("ul");
  let at = start;
  for (let item; at < lines.length && (item = ITEM.exec(lines[at]));) {
    if (isNumbered(item[2]) !== isNumbered(firstMark)) break;
    const rest = linesWhile(
      lines,
      at + 1,
      (line) => !line.trim() || indentOf(line) > indent.length + 1,
    );
    const inner = [
      lines[at].slice(item[0].length),
      ...rest.map((line) => unindent(line, item[0].length)),
    ];
    node.append(element("li", {}, blocks(inner, depth + 1)));
    at += inner.length;
  }
  return { node, length: at - start };
}

function table(lines, at, depth) {
  if (!lines[at].includes("|") || !TABLE_DIVIDER.test(lines[at + 1] ?? "")) return;
  const cells = (line) =>
    line
      .trim()
      .replace(/^\||\|$/g, "")
      .split(/(?<!\\)\|/);
  const row = (tag, line) =>
    element(
      "tr",
      {},
      cells(line).map((cell) => element(tag, {}, inline(cell.trim(), depth))),
    );
  const body = linesWhile(lines, at + 2, (line) => line.includes("|"));
  const rows = [row("th", lines[at]), ...body.map((line) => row("td", line))];
  const node = element("div", { className: "table" }, [element("table", {}, rows)]);
  return { node, length: body.length + 2 };
}

function inline(text, depth) {
  const nodes = [];
  let end = 0;
  for (const found of depth < DEEPEST ? text.matchAll(INLINE) : []) {
    nodes.push(text.slice(end, found.index), span(found, depth + 1));
    end = found.index + found[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span(found, depth) {
  const { escaped, code, label, target, address } = found.groups;
  if (escaped) return escaped;
  if (code) return element("code", {}, [code]);
  const href = target ?? address;
  if (href) {
    if (!/^(https?:\/\/|mailto:)/i.test(href)) return found[0];
    const properties = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
    return element("a", properties, [label ?? address]);
  }
  const tag = ["strong", "del", "em"].find((name) => found.groups[name] !== undefined);
  return element(tag, {}, inline(found.groups[tag], depth));
}
