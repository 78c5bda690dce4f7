"""Seawall's metrics and trace events, defined once for Prometheus and OpenTelemetry.

`catalogue.py` lists every metric. Counters and histograms come from the event stream (`recording.py`). Gauges are read
from the live objects (`gauges.py`) and from each store (`stores.py`). `process.py` gathers these for one process, and
`multiprocess.py` adds up a server's workers. `seawall.prometheus` and `seawall.otel` hand them to their libraries.

`spans.py` and `message_spans.py` write traces. `scrape.py`, `recent.py` and `tables.py` read a metrics page back, for
`seawall top`, `seawall explain` and the console.
"""
