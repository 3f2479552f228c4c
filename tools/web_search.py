"""Web search through Tavily's API."""

import os
import re
from typing import TYPE_CHECKING, Any

from fsm_agent.errors import ToolError, UsageError
from fsm_agent.options import check_counts, check_seconds
from fsm_agent.toolkit.tool import Tool, tool

if TYPE_CHECKING:
    from httpx2 import Response

TAVILY_URL = "https://api.tavily.com"
KEY_VARIABLE = "TAVILY_API_KEY"
MAX_RESULTS = 20
MAX_QUERY_CHARS = 400


def web_search(
    api_key: str | None = None,
    base_url: str | None = None,
    *,
    max_results: int = 5,
    timeout: float = 30,
    options: dict[str, Any] | None = None,
    name: str = "search",
) -> Tool[[str], str]:
    """Make a tool that searches the web.

    Args:
        api_key: Default: $TAVILY_API_KEY, read at each call and sent to Tavily only.
        base_url: Another server with Tavily's API. It gets `api_key`, or no key.
        max_results: Pages in one result, at most 20.
        timeout: Seconds to wait for the server.
        options: More fields of the request, such as `{"topic": "news"}`.
        name: The tool's name.
    """
    check_counts(max_results=max_results)
    check_seconds("timeout", timeout)
    if max_results > MAX_RESULTS:
        raise UsageError(f"max_results is {max_results}; Tavily returns at most {MAX_RESULTS}.")
    server = TAVILY_URL if base_url is None else base_url.rstrip("/")
    if not re.match(r"https?://[^/]", server):
        raise UsageError("base_url must start with http:// or https:// and name a host.")

    def search(query: str) -> str:
        """Search the web for facts and news. Returns the best pages, each with its address and an excerpt.

        Args:
            query: What to look for, in a few words.
        """
        if not 0 < len(query.strip()) <= MAX_QUERY_CHARS:
            raise ToolError(f"The query must have 1 to {MAX_QUERY_CHARS} characters.")
        key = _key(api_key, server)
        request = {"max_results": max_results, **(options or {}), "query": query.strip()}
        response = _post(f"{server}/search", key, request, timeout)
        if not response.is_success:
            raise _failure(response, key)
        return _pages(response) or f"No results for {query!r}. Try other words."

    return tool(search, name=name, idempotent=True)


def _key(given: str | None, server: str) -> str:
    key = (given or (os.environ.get(KEY_VARIABLE, "") if server == TAVILY_URL else "")).strip()
    if not key and server == TAVILY_URL:
        raise ToolError(f"Web search needs a Tavily API key. Set {KEY_VARIABLE}; keys come from https://tavily.com.")
    if not (key.isascii() and key.isprintable()):
        raise ToolError("The Tavily API key has characters that no key has. Copy it again.")
    return key


def _post(url: str, key: str, request: dict[str, Any], timeout: float) -> "Response":
    import httpx2

    headers = {"Authorization": f"Bearer {key}"} if key else {}
    # The library's own messages are left out: they can quote a header or the URL.
    try:
        return httpx2.post(url, json=request, headers=headers, timeout=timeout)
    except httpx2.TimeoutException:
        raise TimeoutError(f"The search service did not answer within {timeout:g} seconds.") from None
    except httpx2.RequestError as error:
        raise ConnectionError(f"The search service could not be reached ({type(error).__name__}).") from None


def _failure(response: "Response", key: str) -> Exception:
    try:
        detail = str(response.json()["detail"]["error"])
    except (ValueError, LookupError, TypeError):
        detail = response.text
    detail = " ".join((detail.replace(key, "***") if key else detail).split())[:300]
    message = f"The search service answered HTTP {response.status_code}: {detail}"
    if response.status_code in (408, 429) or response.is_server_error:
        return ConnectionError(message)
    return ToolError(f"{message} (check the API key)" if response.status_code == 401 else message)


def _pages(response: "Response") -> str:
    try:
        body = response.json()
        pages = [
            "\n".join(filter(None, (page.get("title"), page["url"], page.get("published_date"), page.get("content"))))
            for page in body["results"]
        ]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ToolError("The search service's reply is not a list of results in Tavily's form.") from None
    summary = [f"Summary: {body['answer']}"] if body.get("answer") else []
    return "\n\n".join(summary + [f"[{number}] {page}" for number, page in enumerate(pages, 1)])


search = web_search()
