"use strict";
// Links to evidence, copy buttons and printing. It runs before report.js, so that for printing the
// sections are open by the time that their charts are drawn.
(() => {
  const openEvidence = (hash) => {
    const section = document.getElementById(hash.slice(1));
    if (!(section instanceof HTMLDetailsElement)) return;
    section.open = true;
    section.scrollIntoView();
    section.firstElementChild.focus({ preventScroll: true });
  };
  for (const link of document.querySelectorAll("a.line")) {
    // A second click on one link changes no hash.
    link.addEventListener("click", () => setTimeout(openEvidence, 0, link.hash));
  }
  addEventListener("hashchange", () => openEvidence(location.hash));
  openEvidence(location.hash);

  const copy = async (element) => {
    try {
      await navigator.clipboard.writeText(element.textContent);
      return true;
    } catch {
      // A page that is served over plain HTTP has no clipboard API.
      getSelection().selectAllChildren(element);
      return document.execCommand("copy");
    }
  };
  for (const button of document.querySelectorAll("button.copy")) {
    button.hidden = false;
    button.addEventListener("click", async () => {
      button.textContent = (await copy(button.previousElementSibling)) ? "Copied" : "Press Ctrl-C";
      setTimeout(() => (button.textContent = "Copy"), 3000);
    });
  }

  const opened = new Set();
  const unfold = () => {
    for (const section of document.querySelectorAll("details:not([open])")) {
      opened.add(section);
      section.open = true;
    }
  };
  const fold = () => {
    for (const section of opened) section.open = false;
    opened.clear();
  };
  addEventListener("beforeprint", unfold);
  addEventListener("afterprint", fold);
  matchMedia("print").addEventListener("change", (event) => (event.matches ? unfold() : fold()));
})();
