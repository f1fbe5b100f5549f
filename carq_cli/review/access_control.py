"""Denies access to other users of the machine, and to other sites that are open in the browser."""

from secrets import compare_digest, token_urlsafe

from flask import Flask, abort, redirect, request
from werkzeug import Response

SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    # Footage must not be written to the browser's disk cache.
    "Cache-Control": "no-store",
}


class AccessControl:
    """Makes `app` check the host, the origin and a random token of each request."""

    def __init__(self, app: Flask) -> None:
        self._token, self._tickets = token_urlsafe(24), set[str]()
        self.page_path = f"/?token={self._token}"
        # Against DNS rebinding: a site whose name resolves to this machine still sends that name.
        # Any port is accepted, because an SSH tunnel may change it.
        app.config["TRUSTED_HOSTS"] = ["127.0.0.1", "localhost"]
        app.before_request(self._authorize_request)
        app.after_request(self._add_security_headers)
        app.add_url_rule("/enter/<ticket>", "enter", self._redeem_ticket)

    def create_single_use_path(self) -> str:
        """Return a URL path that redirects to `page_path` once.

        It is safe on a browser's command line, which other users can read.
        """
        self._tickets.add(ticket := token_urlsafe(24))
        return f"/enter/{ticket}"

    def _redeem_ticket(self, ticket: str) -> Response:
        """Invalidate `ticket` and redirect to the page, or abort with 403 if it is not valid."""
        try:
            self._tickets.remove(ticket)
        except KeyError:
            abort(403, "This URL works only once. Open the one that carq review printed.")
        return redirect(self.page_path)

    def _authorize_request(self) -> None:
        """Abort with 403 if the current request has another origin, or lacks the token.

        Static files and single-use URLs need no token.
        """
        if request.origin not in (None, f"http://{request.host}"):
            abort(403, "Another site may not use carq review.")
        # The page's scripts and styles are public, and a module import sends no token.
        if request.endpoint in ("static", "enter"):
            return
        if not compare_digest(request.args.get("token", "").encode(), self._token.encode()):
            abort(403, "Open the whole URL that carq review printed, with its token.")

    def _add_security_headers(self, response: Response) -> Response:
        response.headers.update(SECURITY_HEADERS)
        return response
