"""Keeps a request's files open until its last attempt is over. aiohttp would close them after the first."""

from collections.abc import Iterator
from typing import Any

from aiohttp import FormData, MultipartWriter, payload
from aiohttp.abc import AbstractStreamWriter

from seawall._http_client.aiohttp.private_names import SelfClosingPayload, replace_source, source_of

# aiohttp 3.12.0 closes a file as part of writing it. Later releases close it in `Payload.close`.
_WRITING_CLOSES_FILES = not hasattr(payload.Payload, "close")


class KeptPayload(SelfClosingPayload):
    """The payload for a request's `data`, shared by all its attempts."""

    def __init__(self, data: Any) -> None:
        made: Any = data() if isinstance(data, FormData) else data
        try:
            self.inner = payload.get_payload(made, disposition=None)
        except payload.LookupError:
            self.inner = FormData(made)()
        super().__init__(None, headers=self.inner.headers)
        self.data = data
        self._whole_size = self.inner.size  # aiohttp 3.12 measures a file from its current position.
        self._files: list[Any] = []
        if _WRITING_CLOSES_FILES:
            for part in _parts(self.inner):
                if isinstance(part, payload.IOBasePayload):
                    self._files.append(source_of(part))
                    replace_source(part, _KeptOpen(source_of(part)))

    async def close_files(self) -> None:
        if not _WRITING_CLOSES_FILES:
            await self.inner.close()
        for file in self._files:
            file.close()

    @property
    def size(self) -> int | None:
        return self._whole_size

    @property
    def consumed(self) -> bool:
        return self.inner.consumed

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self.inner.decode(encoding, errors)

    async def as_bytes(self, encoding: str = "utf-8", errors: str = "strict") -> bytes:
        return await self.inner.as_bytes(encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        await self.inner.write(writer)

    async def write_with_length(self, writer: AbstractStreamWriter, content_length: int | None) -> None:
        await self.inner.write_with_length(writer, content_length)

    def sources(self) -> list[object]:
        """What the body is made of: the name and the content of each part."""
        sources: list[object] = []
        for part in _parts(self.inner):
            if part is not self.inner:
                sources.append(part.headers.get("Content-Disposition"))
            if not isinstance(part, MultipartWriter):
                has_source = isinstance(part, payload.BytesPayload | payload.IOBasePayload)
                sources.append(source_of(part) if has_source else part)
        return sources


class _KeptOpen:
    def __init__(self, file: object) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def close(self) -> None:
        pass


def _parts(whole: payload.Payload) -> Iterator[payload.Payload]:
    yield whole
    if isinstance(whole, MultipartWriter):
        for part, _, _ in whole:
            yield from _parts(part)
