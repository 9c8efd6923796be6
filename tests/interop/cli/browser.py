"""What a person does and sees in a browser, for the `page` fixture."""

NARROW = {"width": 390, "height": 800}
WIDE = {"width": 1200, "height": 800}

# Returns the text whose WCAG contrast with what lies behind it is under 4.5, with that ratio.
_FAINT_TEXT = """() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const paint = (colour, alpha = 1) => {
    Object.assign(pen, { fillStyle: colour, globalAlpha: alpha }).fillRect(0, 0, 1, 1);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(byte => byte / 255)
      .map(c => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b;
  };
  const faint = {};
  for (const element of document.body.querySelectorAll("*")) {
    if (!element.checkVisibility()) continue;
    const own = [...element.childNodes].filter(node => node.nodeType === Node.TEXT_NODE);
    const isField = element.matches("select, input:not([type=checkbox], [type=radio])");
    const texts = [[null, isField ? element.value : own.map(node => node.data).join("")]];
    if (element.placeholder) texts.push(["::placeholder", element.placeholder]);
    for (const part of ["::before", "::after"])
      texts.push([part, getComputedStyle(element, part).content.match(/^"(.*?)"/)?.[1] ?? ""]);
    for (const [part, text] of texts.filter(([, text]) => text.trim())) {
      const style = getComputedStyle(element, part), layers = part ? [style] : [];
      for (let at = element; at; at = at.parentElement) layers.unshift(getComputedStyle(at));
      paint(matchMedia("(prefers-color-scheme: dark)").matches ? "#121212" : "white");
      const behind = layers.map(layer => paint(layer.backgroundColor)).at(-1);
      const opacity = layers.reduce((product, layer) => product * layer.opacity, 1);
      const ink = paint(element instanceof SVGElement ? style.fill : style.color, opacity);
      const ratio = (Math.max(ink, behind) + 0.05) / (Math.min(ink, behind) + 0.05);
      if (ratio < 4.5) faint[text.trim()] = Math.round(ratio * 100) / 100;
    }
  }
  return faint;
}"""

_FOCUS_IS_SEEN = """() => {
  const focused = document.activeElement, box = focused.getBoundingClientRect();
  const isOnTop = y => focused.contains(document.elementFromPoint(box.left + box.width / 2, y));
  const isMarked = getComputedStyle(focused).outlineStyle !== "none";
  return isMarked && isOnTop(box.top + 2) && isOnTop(box.bottom - 2);
}"""


def show(page, html, folder, size=WIDE):
    (folder / "page.html").write_text(html, "utf-8")
    page.set_viewport_size(size)
    page.goto("about:blank")
    page.goto((folder / "page.html").as_uri())


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def focused_text(page):
    return page.evaluate("document.activeElement.textContent")


def focus_is_seen(page):
    """Whether what has the focus is outlined, in the window, and under nothing else."""
    return page.evaluate(_FOCUS_IS_SEEN)


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth") > page.viewport_size["width"]


def faint_text(page):
    """Return the ratio of each text with too little contrast, in the light or the dark scheme."""
    faint = {}
    for scheme in "dark", "light":
        page.emulate_media(color_scheme=scheme)
        faint |= {(scheme, text): ratio for text, ratio in page.evaluate(_FAINT_TEXT).items()}
    return faint
