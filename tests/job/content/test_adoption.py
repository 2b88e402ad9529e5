"""An output with no record is judged in view of every runner that may have made it."""

import time
from types import SimpleNamespace

from shardrun.config.settings import Settings
from shardrun.job.content.adoption import Adoption, Age
from shardrun.job.protocol import layout
from shardrun.job.protocol.heartbeat import Beat, Heartbeat
from shardrun.job.protocol.manifest import Manifest
from shardrun.storage import Listing, open_input, open_output


def test_a_runner_that_a_cached_listing_lacks_still_casts_doubt(tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    root, out = open_input(str(tmp_path / "in")), open_output(str(tmp_path / "out"), False)
    began = time.time() - 60
    Heartbeat(out, Beat("host-1-0123abcd", 60, reads=root.location, started=began, first_beat_at=began)).beat()
    (tmp_path / "in/a").write_text("edited after that runner had read it")
    (tmp_path / "out/a.json").write_text("published later still")

    cached, listing = {layout.RUNNERS}, out.raw.list
    monkeypatch.setattr(out.raw, "refresh", cached.discard)
    monkeypatch.setattr(out.raw, "list", lambda folder: Listing([], []) if folder in cached else listing(folder))
    session = SimpleNamespace(storage=out, beat=Beat("own", 60))
    run = SimpleNamespace(session=session, root=SimpleNamespace(storage=root), manifest=Manifest({}, {}))
    run.settings = Settings()
    assert Adoption(run).age("a", out.info("a.json")) is Age.DOUBTFUL
