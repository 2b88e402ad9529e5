"""No other engine can take the port of one that is still loading."""

import random
import socket

import pytest

from shardrun.errors import DeviceError
from shardrun.models.llm.engine_process import _reserve_port
from shardrun.models.llm.engines import HOST


def test_a_reserved_port_is_free_for_its_engine_and_for_no_other(monkeypatch):
    with _reserve_port() as lock:
        port = lock.getsockname()[1]
        monkeypatch.setattr(random.SystemRandom, "sample", lambda *_: [port])
        with pytest.raises(DeviceError, match="No port"):
            _reserve_port()
        engine = socket.create_server((HOST, port))
    with engine, pytest.raises(DeviceError, match="No port"):
        _reserve_port()
    with _reserve_port() as again:
        assert again.getsockname()[1] == port
