// Replace the page's body by a title, a table of contents and every page of the book.
async ([pages, version]) => {
  await MathJax.startup.promise;
  const book = document.createElement("div"), contents = document.createElement("ul");
  const anchor = (name, id) => `${name.replaceAll("/", "-")}--${id}`;
  const names = new Set(pages.map(([name]) => name));
  book.className = "bd-content";
  book.innerHTML = `<div class="cover"><p class="name">dspark-mini</p><p>Version ${version}.
    A slider is shown at one of its frames. The web edition has them all.</p></div>`;
  book.firstChild.append(contents);

  for (const [name, html] of pages) {
    const article = new DOMParser().parseFromString(html, "text/html").querySelector("article");
    const unwanted = "script, .headerlink, .toctree-wrapper, .control, .viewcode-link, .tag_live";
    article.querySelectorAll(`${unwanted}, .tag_hide-input details.above-input`).forEach((e) => e.remove());
    article.querySelectorAll("details").forEach((e) => (e.open = true));
    article.querySelectorAll("[id]").forEach((e) => (e.id = anchor(name, e.id)));
    article.id = anchor(name, "");
    for (const link of article.querySelectorAll("a[href]")) {
      const url = new URL(link.getAttribute("href"), `book:/${name}.html`);
      const page = url.pathname.slice(1).replace(/\.html$/, "");
      if (url.protocol != "book:") continue;
      if (names.has(page)) link.href = `#${anchor(page, url.hash.slice(1))}`;
      else link.removeAttribute("href");
    }
    const entry = Object.assign(document.createElement("a"), { href: `#${article.id}` });
    entry.textContent = article.querySelector("h1").textContent;
    contents.appendChild(document.createElement("li")).append(entry);
    book.append(article);
  }
  document.title = "dspark-mini";
  document.body.replaceChildren(book);
  await MathJax.typesetPromise();
  await document.fonts.ready;
}
