// Runs in every frame before the page's own scripts. It changes nothing in the document, which the evaluators read.
(() => {
  const QUIET = 30; // ms without a change, after which a page with no work pending has settled
  const SHORT = 1000; // ms. A longer timer is not the page answering an action.
  const CONTROLS = `a[href], button, input, select, textarea, summary, [onclick], [contenteditable=""],
    [contenteditable=true], [role=button], [role=link], [role=tab], [role=menuitem], [role=option], [role=checkbox],
    [role=radio], [role=switch], [role=textbox], [role=combobox], [tabindex="0"]`;
  const STRUCTURE = new Set("h1 h2 h3 h4 h5 h6 label li table tr th td form dialog".split(" "));
  const ATTRIBUTES = ["type", "name", "role", "title", "alt", "placeholder", "aria-label", "aria-expanded"];

  // Many pages make a plain element clickable with a listener alone, and no API lists those afterwards.
  const listening = new WeakSet();
  const listen = EventTarget.prototype.addEventListener;
  EventTarget.prototype.addEventListener = function (type) {
    if (this instanceof Element && (type === "click" || type === "mousedown")) listening.add(this);
    return listen.apply(this, arguments);
  };

  const pending = new Set(); // short timers and requests
  const { setTimeout, clearTimeout, fetch } = window;
  const send = XMLHttpRequest.prototype.send;
  window.setTimeout = (handler, delay, ...more) => {
    const timer = setTimeout(handler, delay, ...more);
    if (!(delay > SHORT)) {
      pending.add(timer);
      setTimeout(() => pending.delete(timer), delay);
    }
    return timer;
  };
  window.clearTimeout = (timer) => {
    pending.delete(timer);
    clearTimeout(timer);
  };
  window.fetch = (...given) => {
    const response = fetch(...given);
    pending.add(response);
    return response.finally(() => pending.delete(response));
  };
  XMLHttpRequest.prototype.send = function () {
    pending.add(this);
    this.addEventListener("loadend", () => pending.delete(this));
    return send.apply(this, arguments);
  };

  // Waits `least` ms, and then until the page is at rest or `most` ms have passed.
  async function settle(least, most) {
    const started = performance.now();
    let changed = true;
    const observer = new MutationObserver(() => (changed = true));
    observer.observe(document, { subtree: true, childList: true, attributes: true, characterData: true });
    const moving = (animation) => animation.playState === "running" && animation.effect.getTiming().iterations < 9;
    const busy = () => document.readyState !== "complete" || pending.size > 0 || document.getAnimations().some(moving);
    for (let waited = 0; waited < least || (waited < most && (changed || busy())); ) {
      changed = busy();
      await new Promise((resolve) => setTimeout(resolve, QUIET));
      waited = performance.now() - started;
    }
    observer.disconnect();
  }

  const escape = (text) => text.replace(/[&<>]/g, (c) => ({ "&": "&amp;", "<": "&lt;", ">": "&gt;" })[c]);
  const squeeze = (text) => text.replace(/\s+/g, " ");
  const inView = (box, view) =>
    box.width > 0 && box.height > 0 &&
    box.right > view.left && box.left < view.right && box.bottom > view.top && box.top < view.bottom;
  const overlap = (a, b) => ({
    left: Math.max(a.left, b.left), right: Math.min(a.right, b.right),
    top: Math.max(a.top, b.top), bottom: Math.min(a.bottom, b.bottom),
  });

  // A point at which a click lands on the element, if nothing covers it. A link that wraps has several boxes.
  function reach(element, view) {
    for (const box of element.getClientRects()) {
      if (!inView(box, view)) continue;
      const { left, right, top, bottom } = overlap(box, view);
      const [x, y] = [(left + right) / 2, (top + bottom) / 2];
      const hit = element.getRootNode().elementFromPoint(x, y);
      if (element.contains(hit) || hit?.closest("label")?.control === element) return [x, y];
    }
  }

  let numbered = [];

  // The viewport as simplified HTML: its text, its structure, and a number on whatever can be clicked.
  function observe(boxes) {
    numbered = [];
    const whole = (frame) => ({ left: 0, top: 0, right: frame.innerWidth, bottom: frame.innerHeight });

    function write(node, view, [dx, dy], inherited) {
      if (node.nodeType === Node.TEXT_NODE) {
        if (!node.data.trim()) return " ";
        const range = node.ownerDocument.createRange();
        range.selectNode(node);
        return inherited.visibility === "visible" && inView(range.getBoundingClientRect(), view)
          ? escape(squeeze(node.data))
          : "";
      }
      if (node.nodeType !== Node.ELEMENT_NODE) return "";
      const frame = node.ownerDocument.defaultView;
      const [tag, style, box] = [node.localName, frame.getComputedStyle(node), node.getBoundingClientRect()];
      if (style.display === "none" || tag === "noscript") return "";
      if (tag === "iframe" && node.contentDocument?.body && inView(box, view)) {
        const offset = [dx + box.left + node.clientLeft, dy + box.top + node.clientTop];
        return write(node.contentDocument.body, whole(node.contentWindow), offset, style);
      }
      if (style.position === "fixed") view = whole(frame);

      const pointer = style.cursor === "pointer" && inherited.cursor !== "pointer";
      // A listener on a container of controls only hears clicks for them.
      const listens = tag !== "body" && frame.esopt?.listening.has(node) && !node.querySelector(CONTROLS);
      const point = (node.matches(CONTROLS) || pointer || listens) && !node.disabled && reach(node, view);
      const attributes = {};
      if (point) attributes.id = numbered.push({ node, box, x: point[0] + dx, y: point[1] + dy }) - 1;
      if (point && boxes) attributes["data-bbox"] = [box.x + dx, box.y + dy, box.width, box.height].map(Math.round);

      const shown = style.visibility === "visible" && inView(box, view);
      const field = tag === "input" || tag === "textarea" || tag === "select";
      let inner = "";
      if (tag === "select" && shown) {
        const option = (o) => `<option${o.selected ? " selected" : ""}>${escape(o.text)}</option>`;
        inner = [...node.options].map(option).join("");
      } else if (!field) {
        const clips = style.overflow !== "visible" && tag !== "body" && style.display !== "contents";
        const slotted = node.assignedNodes?.({ flatten: true });
        let children = [...(slotted ?? (node.shadowRoot ?? node).childNodes)];
        if (tag === "details" && !node.open) children = children.filter((child) => child.localName === "summary");
        inner = children.map((child) => write(child, clips ? overlap(view, box) : view, [dx, dy], style)).join("");
      }
      const gap = style.display.startsWith("inline") && tag !== "br" ? "" : " ";
      const kept = point || (shown && (field || (tag === "img" && node.alt))) || (STRUCTURE.has(tag) && inner.trim());
      if (!(kept || (shown && tag === "td"))) return gap + inner + gap;

      for (const name of ATTRIBUTES) if (node.getAttribute(name)) attributes[name] = node.getAttribute(name);
      if (node.type === "checkbox" || node.type === "radio") attributes.checked = node.checked;
      else if (field && tag !== "select" && node.value) attributes.value = node.value;
      if (point && !field && !inner.trim() && node.getAttribute("class")) attributes.class = node.getAttribute("class");
      const written = Object.entries(attributes).map(
        ([name, value]) => ` ${name}="${escape(squeeze(String(value))).replaceAll('"', "&quot;")}"`,
      );
      return `<${tag}${written.join("")}>` + (tag === "input" || tag === "img" ? "" : `${inner.trim()}</${tag}>`);
    }

    const root = document.body ?? document.documentElement;
    return write(root, whole(window), [0, 0], {}).replace(/ +/g, " ").trim();
  }

  // Where to click, though the element may have moved since it was numbered. Null if it is not there.
  function locate(id) {
    if (!numbered[id]?.node.getClientRects().length) return null;
    const { node, box, x, y } = numbered[id];
    const now = node.getBoundingClientRect();
    return [x + now.x - box.x, y + now.y - box.y];
  }

  function choose(id, text) {
    const select = numbered[id]?.node;
    const [options, wanted] = [[...(select?.options ?? [])], text.trim().toLowerCase()];
    const option =
      options.find((o) => o.text.toLowerCase() === wanted) ?? options.find((o) => o.text.toLowerCase().includes(wanted));
    if (!option) return;
    option.selected = true;
    for (const type of ["input", "change"]) select.dispatchEvent(new Event(type, { bubbles: true }));
  }

  // The page, or where that is at its end, the largest part of it that scrolls.
  function scroll(direction) {
    const area = (element) => element.clientWidth * element.clientHeight;
    const parts = [...document.querySelectorAll("*")].filter(
      (element) => element.scrollHeight > element.clientHeight && /auto|scroll/.test(getComputedStyle(element).overflowY),
    );
    for (const part of [document.scrollingElement, ...parts.sort((a, b) => area(b) - area(a))]) {
      const before = part.scrollTop;
      part.scrollBy({ top: (direction * Math.min(part.clientHeight, innerHeight) * 2) / 3, behavior: "instant" });
      if (part.scrollTop !== before) return;
    }
  }

  window.esopt = { listening, settle, observe, locate, choose, scroll };
})();
