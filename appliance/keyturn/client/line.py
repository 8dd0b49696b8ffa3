"""Short calls to an appliance, which reach the TLS key that its evidence names and no other."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import httpx2
from pydantic import BaseModel, ValidationError

from keyturn.client.http import TIMEOUT, api_error, connect, pinned_context, reaching
from keyturn.client.keeper import Keeper
from keyturn.client.verification import PolicySource, attest
from keyturn.errors import KeyturnError, explain


class Line:
    def __init__(self, url: str, policy: PolicySource, keeper: Keeper | None = None) -> None:
        self.url, self.attested = url, attest(url, policy, keeper)
        context = pinned_context(self.attested.statement.tls_certificate)
        self._client = connect(httpx2.Client, verify=context)

    def ask[Answer: BaseModel](
        self,
        route: str,
        answer: type[Answer],
        body: BaseModel | None = None,
        token: str | None = None,
    ) -> Answer:
        content = body.model_dump_json().encode() if body else None
        with self.open("POST" if body else "GET", route, content, token) as response:
            return answer_of(response.read(), answer)

    @contextmanager
    def open(
        self,
        method: str,
        route: str,
        content: bytes | Iterable[bytes] | None = None,
        token: str | None = None,
        headers: Mapping[str, str] = {},
        timeout: httpx2.Timeout = TIMEOUT,
    ) -> Iterator[httpx2.Response]:
        """A successful response, not yet read."""
        # Thousands of idle agents must not each hold one of the gateway's connections.
        sent = {"content-type": "application/json", "connection": "close", **headers}
        sent |= {"authorization": f"Bearer {token}"} if token else {}
        request = self._client.stream(
            method, self.url + route, content=content, headers=sent, timeout=timeout
        )
        with reaching(self.url), request as response:
            if response.status_code != 200:
                raise api_error(response.status_code, response.read())
            yield response

    def close(self) -> None:
        self._client.close()


def answer_of[Answer: BaseModel](body: bytes, answer: type[Answer]) -> Answer:
    try:
        return answer.model_validate_json(body, extra="ignore")
    except ValidationError as error:
        raise KeyturnError(f"cannot read the appliance's answer: {explain(error)}") from None
