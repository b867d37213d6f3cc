"""Lists a directory on an HTTP server by parsing the links of its index page."""

from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from fastload.system import fallback


class _LinkParser(HTMLParser):
    """Collects the absolute URL and the text of each link."""

    def __init__(self, page_url: str) -> None:
        super().__init__()
        self.links: list[tuple[str, str]] = []
        self._base_url = page_url
        self._current_link: tuple[str, list[str]] | None = None

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.handle_endtag(tag)
        target = (dict(attrs).get("href") or "").strip()
        with fallback.suppress_and_log("a link that is not a valid URL"):
            if tag == "base":
                self._base_url = urljoin(self._base_url, target)
            elif tag == "a":
                self._current_link = urljoin(self._base_url, target), []

    def handle_data(self, data: str) -> None:
        if self._current_link:
            self._current_link[1].append(data)

    def handle_endtag(self, tag: str) -> None:
        if tag == "a" and self._current_link:
            self.links.append((self._current_link[0], "".join(self._current_link[1]).strip()))
            self._current_link = None


def _split_url_components(url: str) -> list[str]:
    parts = urlsplit(url)
    names = [unquote(name, errors="surrogateescape") for name in parts.path.split("/") if name]
    return [parts.hostname or "", *names]


def parse_index_page(html: str, page_url: str) -> dict[str, bool]:
    """Maps the name of each direct child of the directory at `page_url` to whether it is a directory."""
    parser = _LinkParser(page_url)
    parser.feed(html + "</a>")
    page_components, entries = _split_url_components(urljoin(page_url, ".")), dict[str, bool]()
    for link, text in parser.links:
        *parent, name = _split_url_components(link)
        if parent == page_components and "/" not in name and name not in (".", ".."):
            is_directory = urlsplit(link).path.endswith("/") or text == f"{name}/"
            entries[name] = entries.get(name, False) or is_directory
    return entries


async def list_http_directory(filesystem: Any, url: str) -> dict[str, bool]:
    """Fetches and parses the index page with the session of `filesystem`, whose `ls` omits some names."""
    session = await filesystem.set_session()
    async with session.get(filesystem.encode_url(f"{url}/"), **filesystem.kwargs) as response:
        response.raise_for_status()
        if "Content-Type" in response.headers and "html" not in response.content_type:
            return {}
        return parse_index_page(await response.text(errors="surrogateescape"), str(response.url))
