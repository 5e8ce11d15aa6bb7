"""The routes of the dashboard's page. It holds no data, and asks for the API key itself."""

import base64
import hashlib
from importlib import resources

from starlette.requests import Request as HttpRequest
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

PAGE_PATHS = "/", "/dashboard", "/dashboard/"
_PARTS = {
    "style": ["page.css"],
    "script": ["common.js", "cluster.js", "plots.js", "requests.js", "prompt.js", "page.js"],
}


def _page() -> tuple[str, dict[str, str]]:
    """Returns the page, with its style and script inlined, and headers that let nothing else in it run or load."""
    folder, hashes = resources.files("baton.observe") / "dashboard", {}
    page = (folder / "page.html").read_text("utf-8")
    for tag, names in _PARTS.items():
        text = "".join((folder / name).read_text("utf-8") for name in names)
        page = page.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        hashes[tag] = f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
    rest = "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    return page, {"Content-Security-Policy": f"default-src 'none'; {'; '.join(hashes.values())}; {rest}"}


def page_routes() -> list[Route]:
    page, headers = _page()

    async def answer(http: HttpRequest) -> Response:
        if http.scope["path"].endswith("/dashboard/"):  # the page's paths are relative, for the sake of proxies
            return RedirectResponse(f"../dashboard?{http.query_params}".removesuffix("?"))
        return HTMLResponse(page, headers=headers)

    return [Route(path, answer) for path in PAGE_PATHS]
