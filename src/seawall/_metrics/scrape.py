"""Reads Seawall's metrics from a running service, for `top`, `explain` and the console."""

import base64
import http.client
import math
import time
import urllib.error
import urllib.request
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from urllib.parse import unquote, urlsplit

from seawall._metrics.catalogue import ALL, Labels, Metric
from seawall._util.extras import needs_extra
from seawall._util.text import describe_error, printable

SCRAPE_TIMEOUT = 3.0
_LARGEST_PAGE = 32 * 1024 * 1024

# The sample's name, its metric's labels, and for a bucket its upper bound.
Key = tuple[str, Labels, float | None]


class ScrapeFailed(Exception):
    pass


class ScrapeTarget:
    """A metrics page. `name` holds neither its password nor its query."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise ValueError("a metrics URL is like http://localhost:8000/metrics, or just localhost:8000")
        path = parts.path if parts.path.strip("/") else "/metrics"
        plain = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=path)
        self.name = printable(plain.netloc + plain.path)
        self._url = plain.geturl()
        self._login = parts.username and f"{unquote(parts.username)}:{unquote(parts.password or '')}"

    @classmethod
    def distinct(cls, urls: Iterable[str]) -> list["ScrapeTarget"]:
        """A page that is named twice must not count twice."""
        return list({target._url: target for target in map(cls, urls)}.values())

    def scrape(self) -> "Samples":
        try:
            samples = Samples.parse(self._fetch().decode("utf-8-sig"))
        except urllib.error.HTTPError as error:
            error.close()
            raise ScrapeFailed(f"{self.name} answered {error.code}") from None
        except urllib.error.URLError as error:
            raise ScrapeFailed(f"{self.name} cannot be reached: {printable(str(error.reason))}") from None
        except http.client.InvalidURL:
            raise ScrapeFailed(f"{self.name} is not a valid URL") from None
        except (OSError, ValueError, OverflowError, http.client.HTTPException) as error:
            raise ScrapeFailed(f"{self.name} cannot be read: {describe_error(error)}") from None
        if not samples.values:
            raise ScrapeFailed(f"{self.name} has no Seawall metrics: does it call seawall.prometheus.instrument()?")
        return samples

    def _fetch(self) -> bytes:
        request = urllib.request.Request(self._url, headers={"Accept": "text/plain; version=0.0.4"})
        if self._login:
            request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(self._login.encode()).decode()}")
        page, ends = bytearray(), time.monotonic() + SCRAPE_TIMEOUT
        with urllib.request.urlopen(request, timeout=SCRAPE_TIMEOUT) as response:
            while chunk := response.read1(65536):
                page += chunk
                if len(page) > _LARGEST_PAGE:
                    raise ValueError("the page is larger than 32 MiB")
                if time.monotonic() > ends:
                    raise TimeoutError(f"the page took more than {SCRAPE_TIMEOUT:g} s")
            if response.length:
                raise ValueError("the page was cut short")
        return bytes(page)


@dataclass(frozen=True)
class Histogram:
    """`below` is how many values were at most each bound. The last bound is infinite."""

    below: list[tuple[float, float]]

    @property
    def count(self) -> float:
        return self.below[-1][1] if self.below else 0

    def bound_of(self, rank: float) -> float:
        """The time that the fastest `rank` values stayed within."""
        return next((bound for bound, count in self.below if count >= rank), math.inf)

    def quantile(self, share: float) -> float | None:
        """Estimated as Prometheus does, along a straight line through the bucket."""
        rank, lower, fewer = share * self.count, 0.0, 0.0
        for bound, count in self.below if self.count else ():
            if count >= rank:
                return lower if bound == math.inf else lower + (bound - lower) * (rank - fewer) / (count - fewer)
            lower, fewer = bound, count
        return None


class Samples:
    def __init__(self, pairs: Iterable[tuple[Key, float]] = ()) -> None:
        """Values of one key, from several processes, combine as their metric says."""
        self.values: dict[Key, float] = {}
        # By the metric's name and the first label, so that a row does not search all the other rows' series.
        self._index: defaultdict[str, defaultdict[Labels, list[Key]]] = defaultdict(lambda: defaultdict(list))
        for key, value in pairs:
            if key in self.values:
                self.values[key] = ALL[key[0]].combine(self.values[key], value)
            else:
                self.values[key] = value
                self._index[key[0]][key[1][:1]].append(key)

    @classmethod
    def parse(cls, page: str) -> "Samples":
        with needs_extra("prometheus"):
            from prometheus_client.parser import text_string_to_metric_families

        pairs: list[tuple[Key, float]] = []
        ours = "\n".join(line for line in page.split("\n") if line.lstrip().startswith("seawall_"))
        for dialect in text_string_to_metric_families(ours):
            for sample in dialect.samples:
                metric, bound = ALL.get(sample.name.removesuffix("_bucket")), sample.labels.get("le")
                if metric and (metric.kind == "histogram") == (bound is not None) and math.isfinite(sample.value):
                    labels = tuple(sample.labels.get(label, "") for label in metric.labels)
                    pairs.append(((metric.name, labels, None if bound is None else float(bound)), sample.value))
        return cls(pairs)

    @classmethod
    def combined(cls, several: Iterable["Samples"]) -> "Samples":
        return cls(pair for samples in several for pair in samples.values.items())

    def counted_since(self, earlier: "Samples") -> dict[Key, float] | None:
        """None if a count went down, as it does when the service restarts."""
        counts = (key for key in self.values if ALL[key[0]].kind != "gauge")
        changes = {key: self.values[key] - earlier.values.get(key, 0) for key in counts}
        return None if any(change < 0 for change in changes.values()) else changes

    def owners(self, metric: Metric) -> list[Labels]:
        return sorted({labels[: len(metric.owner)] for _, labels, _ in self._matching(metric, ())})

    def get(self, metric: Metric, *labels: str) -> float | None:
        return self.values.get((metric.name, labels, None))

    def total(self, metric: Metric, *first_labels: str, ending: str | None = None) -> float:
        """The sum of the series whose labels start so, and whose last label is `ending` if that is given."""
        keys = self._matching(metric, first_labels)
        return sum(self.values[key] for key in keys if ending is None or key[1][-1] == ending)

    def histogram(self, metric: Metric, *first_labels: str) -> Histogram:
        below: defaultdict[float, float] = defaultdict(float)
        for key in self._matching(metric, first_labels):
            below[key[2] or 0] += self.values[key]
        return Histogram(sorted(below.items()))

    def _matching(self, metric: Metric, first_labels: Labels) -> Iterable[Key]:
        groups = self._index[metric.name]
        keys = groups.get(first_labels[:1], ()) if first_labels else chain.from_iterable(groups.values())
        return (key for key in keys if key[1][: len(first_labels)] == first_labels)
