"""Runs librdkafka's mock cluster, and writes its port to the file named. SIGUSR1 takes it down, SIGUSR2 brings it up.

This is the cluster behind `test.mock.num.brokers`. It is driven through the C API, which alone can take it down.
"""

import ctypes
import os
import signal
import sys
from importlib.metadata import files
from pathlib import Path


def load_library():
    """`KAFKA_MOCK_LIBRARY` may name a newer librdkafka than the client's, since an old mock cannot create topics."""
    [own] = [file.locate() for file in files("confluent-kafka") if file.match("librdkafka*.so*")]
    return ctypes.CDLL(os.environ.get("KAFKA_MOCK_LIBRARY") or str(own))


def can_create_topics():
    return "KAFKA_MOCK_LIBRARY" in os.environ or hasattr(load_library(), "rd_kafka_mock_set_controller_id")


if __name__ == "__main__":
    signals = {signal.SIGUSR1, signal.SIGUSR2}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    library = load_library()
    library.rd_kafka_new.restype = library.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    owner = ctypes.c_void_p(library.rd_kafka_new(0, None, ctypes.create_string_buffer(512), ctypes.c_size_t(512)))
    cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(owner, 1))
    library.rd_kafka_mock_set_controller_id(cluster, 1)
    draft = Path(sys.argv[1] + ".draft")
    draft.write_bytes(library.rd_kafka_mock_cluster_bootstraps(cluster).rpartition(b":")[2])
    draft.rename(sys.argv[1])
    while True:
        down = signal.sigwait(signals) == signal.SIGUSR1
        (library.rd_kafka_mock_broker_set_down if down else library.rd_kafka_mock_broker_set_up)(cluster, 1)
