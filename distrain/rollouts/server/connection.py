"""HTTP requests to the server, with a limit on retries. No error quotes the URL's credentials."""

import os
import time
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote, urlsplit

import requests

from distrain.errors import RunError, UserError
from distrain.runtime.files import json_object_of
from distrain.runtime.secrets import HIDDEN, redact_address, redact_quoted

API_KEY = "DISTRAIN_SERVER_API_KEY"
# Seconds before each retry. No server restarts so fast, and one that did would sample from its first weights.
PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0)
_SECONDS_TO_CONNECT = 10


class ServerError(RunError):
    """A request that has failed for good. `status` is None if there was no reply."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _Unreachable(ServerError):
    """A connection that was refused, or that broke."""


class Connection:
    """One server. Any thread may use it."""

    def __init__(self, url: str, timeout_minutes: float) -> None:
        self._url, self.label, self._timeout_minutes = url, redact_address(url), timeout_minutes
        if HIDDEN in url:
            raise UserError("rollout.server is from a saved recipe, which leaves credentials out. Give the whole URL.")
        parts = urlsplit(url)
        self._root = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/').removesuffix('/v1')}"
        self._query, self._retries = parts.query, True
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        self._login = (user, password) if user and password else None
        self._key = None if self._login else user or password or os.environ.get(API_KEY)

    def request(self, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """A POST of `body`, or else a GET. Returns the reply's JSON object, which is empty if it has none."""
        for pause in PAUSES if self._retries else ():
            try:
                return self._request_once(route, body)
            except ServerError as error:
                if not (isinstance(error, _Unreachable) or _may_pass(error.status)):
                    raise
            time.sleep(pause)
        return self._request_once(route, body)

    def _request_once(self, route: str, body: dict[str, Any] | None) -> dict[str, Any]:
        """On a connection of its own, since a session is not safe for threads."""
        try:
            with requests.Session() as session:
                session.trust_env = False  # a server that shares our disk is not behind the cluster's web proxy
                reply = session.request(
                    "GET" if body is None else "POST",
                    self._root + route,
                    params=self._query,
                    json=body,
                    auth=self._login,
                    headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
                    timeout=(_SECONDS_TO_CONNECT, 60 * self._timeout_minutes),
                    verify=os.environ.get("REQUESTS_CA_BUNDLE") or True,
                )
        except requests.ReadTimeout:
            raise self.error(
                f"did not answer {route} within layout.timeout_minutes={self._timeout_minutes:g}"
            ) from None
        except requests.RequestException as error:
            raise _Unreachable(self._words(f"cannot be reached: {_first_cause(error)}")) from None
        if not reply.ok:
            raise self.error(f"answered {route} with {reply.status_code}: {_reason(reply)}", reply.status_code)
        return json_object_of(reply.content)

    def give_up_soon(self) -> None:
        """For a run that is ending, which a server that hangs must not hold up."""
        self._timeout_minutes, self._retries = min(self._timeout_minutes, _SECONDS_TO_CONNECT / 60), False

    def error(self, what: str, status: int | None = None) -> ServerError:
        return ServerError(self._words(what), status)

    def _words(self, what: str) -> str:
        what = redact_quoted(what.replace(self._key, HIDDEN) if self._key else what, self._url)
        return f"rollout.server {self.label} {what[:600].rstrip('.')}."


def _may_pass(status: int | None) -> bool:
    return bool(status and (status >= 500 or status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)))


def _first_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(error) or type(error).__name__


def _reason(reply: requests.Response) -> str:
    keys = json_object_of(reply.content)
    keys = keys["error"] if isinstance(keys.get("error"), dict) else keys
    told = next((keys[key] for key in ("message", "error_message", "error", "detail") if keys.get(key)), reply.text)
    return " ".join(str(told).split()) or reply.reason
