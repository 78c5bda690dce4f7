"""`Address`, which keeps the password in a broker's URL out of errors, and so out of logs and dead letters."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self
from urllib.parse import parse_qsl, unquote, urlsplit

from seawall._util.text import describe_error
from seawall.durable.brokers._contract import BrokerUnavailable, MessageRefused


class Address:
    """Where a broker is, in words that are safe to show."""

    def __init__(self, shown: str, secrets: Iterable[str] = ()) -> None:
        self._shown = shown
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)

    @classmethod
    def of(cls, urls: str | Sequence[str], schemes: Sequence[str]) -> Self:
        """Shows the scheme, host and port alone. Raises `ValueError`, which does not quote the URL, for a bad one."""
        shown, secrets = [], []
        for url in [urls] if isinstance(urls, str) or not isinstance(urls, Sequence) or not urls else urls:
            try:
                parts = urlsplit(url) if isinstance(url, str) else urlsplit("")
                # A password with a bare / ? or # ends the host early, and would be shown as a part of it.
                may_hold_at = parts.scheme in ("http", "https", "unix") and ":" not in parts.netloc
                cut_short = "@" in parts.path + parts.query + parts.fragment and not (
                    may_hold_at or "@" in parts.netloc
                )
                located = parts.path if parts.scheme == "unix" else parts.hostname and parts.port != 0
            except ValueError:
                cut_short = True
            if cut_short:
                raise ValueError(
                    "the URL is malformed: check its port, and percent-encode any / ? # [ ] @ in its parts"
                )
            if parts.scheme not in schemes or not located:
                raise ValueError(f"the URL must start with {' or '.join(f'{each}://' for each in schemes)} and a host")
            shown.append(f"{parts.scheme}://{parts.netloc.rpartition('@')[2] or parts.path}")
            secret = parts.password or parts.username or ""  # a name alone is a token
            secrets += [secret, unquote(secret), *(value for name, value in parse_qsl(parts.query) if "pass" in name)]
        return cls(",".join(shown), secrets)

    def __str__(self) -> str:
        return self._shown

    def explain(self, reason: BaseException | str) -> str:
        text = reason if isinstance(reason, str) else describe_error(reason)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return f"{self}: {text}"

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """An error inside counts as the broker's fault, and uses no attempt, unless it is a `MessageRefused`."""
        try:
            yield
        except MessageRefused as error:
            raise MessageRefused(self.explain(str(error))) from None
        except BrokerUnavailable as error:
            raise BrokerUnavailable(self.explain(str(error)), retry_after=error.retry_after) from None
        except Exception as error:
            raise BrokerUnavailable(self.explain(error)) from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            # Clients cancel what waits on a connection that they have lost.
            raise BrokerUnavailable(self.explain("the connection was closed")) from None
