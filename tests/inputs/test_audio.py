import errno
import io
import struct
import subprocess

import numpy as np
import pytest

from shardrun import Item
from shardrun.errors import ItemError
from shardrun.inputs.decode.audio import Clock, read_audio, stream_audio
from shardrun.inputs.items import BytesItem
from tests.models.hf.support import needs_ffmpeg, start_late, tone, write_wav


def assert_is_the_tone(samples, tolerance):
    assert samples.dtype == np.float32
    np.testing.assert_allclose(samples[1000:7000], tone(0.5, 16000)[1000:7000], atol=tolerance)


@pytest.mark.parametrize("rate", [8000, 16000, 44100, 44101, 192000])
def test_wav_of_any_rate_is_resampled(tmp_path, rate):
    samples = read_audio(write_wav(tmp_path / "a.wav", tone(0.5, rate), rate), 16000)
    assert len(samples) == pytest.approx(8000, abs=1)
    assert_is_the_tone(samples, 1e-3)


@pytest.mark.parametrize("width", [1, 2, 3, 4])
def test_wav_of_any_depth_is_the_mean_of_its_channels(tmp_path, width):
    channels = tone(0.5, 16000)[:, None] * [1.5, 0, 1.5]
    samples = read_audio(write_wav(tmp_path / "a.wav", channels, 16000, width), 16000)
    assert_is_the_tone(samples, max(2.0 ** (1 - 8 * width), 1e-6))


@pytest.mark.parametrize("size", [32000, 0, 0xFFFFFFFF])
def test_extensible_float_wav_with_other_chunks_or_from_a_pipe_is_read(tmp_path, size):
    layout = struct.pack("<HHIIHHHHI", 0xFFFE, 1, 16000, 64000, 4, 32, 22, 32, 4)
    layout += bytes.fromhex("0300000000001000800000aa00389b71")
    head = b"RIFF\0\0\0\0WAVEiXML\3\0\0\0odd\0fmt " + struct.pack("<I", len(layout)) + layout
    (tmp_path / "a.wav").write_bytes(
        head + b"data" + struct.pack("<I", size) + tone(0.5, 16000).astype("<f4").tobytes()
    )
    assert_is_the_tone(read_audio(Item(tmp_path / "a.wav"), 16000), 1e-6)


def test_resampling_removes_what_the_new_rate_cannot_hold(tmp_path):
    whistle = write_wav(tmp_path / "a.wav", tone(0.5, 48000, hertz=12000), 48000)
    assert abs(read_audio(whistle, 16000)[200:-200]).max() < 1e-3


@pytest.mark.parametrize(("gains", "cancel"), [([1, -1], True), ([-0.9, 1], True), ([8] + [0] * 7, False)])
def test_channels_that_cancel_give_the_loudest_with_a_notice(tmp_path, caplog, gains, cancel):
    scale = max(gains)
    samples = read_audio(write_wav(tmp_path / "a.wav", tone(0.5, 16000)[:, None] * gains / scale, 16000), 16000)
    assert_is_the_tone(samples * scale, 1e-3)
    assert ("channels of a.wav cancel" in caplog.text) == cancel


@pytest.mark.parametrize(("keep", "cause"), [(0, "is empty"), (30, "is cut off"), (5000, "is cut off")])
def test_a_cut_off_wav_fails_by_name(tmp_path, keep, cause):
    item = write_wav(tmp_path / "a.wav", tone(0.5, 16000), 16000)
    item.path.write_bytes(item.read_bytes()[:keep])
    with pytest.raises(ItemError, match=f"a.wav {cause}"):
        read_audio(item, 16000)


def test_sound_is_streamed_in_blocks_of_the_length_asked_for(tmp_path):
    blocks = list(stream_audio(write_wav(tmp_path / "a.wav", tone(0.5, 44100), 44100), 16000, 0.2))
    assert list(map(len, blocks)) == [3200, 3200, 1600]
    assert_is_the_tone(np.concatenate(blocks), 1e-3)


QUIET_THEN_LOUD = "-af aeval='gt(t,2)*(random(0)-0.5)':c=same"
MADE_BY = {
    "-a:b.flac": "-t 0.5",
    "tone.m4a": "-t 0.5",
    "mulaw.wav": "-t 0.5 -c:a pcm_mulaw",
    "float.wav": "-t 0.5 -c:a pcm_f32le -ar 16000",
    "stereo.aac": "-t 1",
    "mono.aac": "-t 1 -ac 1",
    "other-rate.ogg": "-t 0.5 -ar 22050",
    "tracks.mka": "-t 2 -map 0 -map 1 -c:a flac",
    "no-header.mp3": "-t 2 -write_xing 0",
    "paused.webm": "-t 4 -af aselect='not(between(t,1,3))'",
    "short.wmv": "-map 0 -map 2 -af atrim=0:2",
    "piped.wav": "-t 4 -c:a adpcm_ms -seekable 0",
    "tone.flac": "-t 4",
    "tone.mp3": "-t 4",
    "tone.aiff": "-t 4",
    "constant.mp3": f"-t 6 {QUIET_THEN_LOUD}",
    "varying.mp3": f"-t 5 {QUIET_THEN_LOUD} -q:a 2",
    "varying-no-header.mp3": f"-t 5 {QUIET_THEN_LOUD} -q:a 2 -write_xing 0",
    "varying-piped.flac": f"-t 5 {QUIET_THEN_LOUD} -seekable 0",
    "varying.aac": f"-t 5 {QUIET_THEN_LOUD} -aac_coder fast",
    "varying.ogg": f"-t 5 {QUIET_THEN_LOUD}",
    "varying.opus": f"-t 5 {QUIET_THEN_LOUD} -compression_level 0",
    "varying.webm": f"-t 5 {QUIET_THEN_LOUD} -compression_level 0",
    "varying.flac": f"-t 5 {QUIET_THEN_LOUD}",
}
"""ffmpeg's options for each file. Input 0 is a stereo tone, 1 is silence and 2 is a video."""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder of those files. One call makes them all, since starting ffmpeg costs more than most of them."""
    folder = tmp_path_factory.mktemp("sounds")
    write_wav(folder / "source.wav", tone(6, 44100)[:, None] * [1, 1], 44100)
    words = "ffmpeg -v error -i source.wav -f lavfi -i anullsrc=d=2 -f lavfi -i color=s=32x32:d=9"
    for name, options in MADE_BY.items():
        words += f" {options if '-map' in options else '-map 0 ' + options} ./{name}"
    subprocess.run(words.split(), cwd=folder, check=True)
    return folder


def read_bytes_as(name, data):
    return read_audio(BytesItem(name, data), 16000)


@needs_ffmpeg
@pytest.mark.parametrize("name", ["-a:b.flac", "tone.m4a", "mulaw.wav", "tone.mp3"])
def test_other_formats_are_read_with_no_program(made, tmp_path, monkeypatch, caplog, name):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_is_the_tone(read_audio(Item(made / name), 16000), 0.05)
    assert not caplog.records


@needs_ffmpeg
@pytest.mark.parametrize("name", ["tone.flac", "tone.mp3", "tone.aiff", "tone.m4a", "varying.opus", "varying.webm"])
def test_a_cut_off_file_fails_by_name(made, name):
    data = (made / name).read_bytes()
    with pytest.raises(ItemError, match=f"{name} is cut off"):
        read_bytes_as(name, data[: len(data) * 6 // 10])


@needs_ffmpeg
def test_files_that_have_lost_nothing_are_read_though_they_look_odd(made):
    subprocess.run(
        ["ffmpeg", "-v", "error", "-i", "tone.flac", "-t", "2", "-c", "copy", "part.flac"], cwd=made, check=True
    )
    mp3 = (made / "no-header.mp3").read_bytes()
    tag = b"ID3\3\0\0\0\1\0\0" + np.random.default_rng(0).bytes(2**14)
    (made / "joined.mp3").write_bytes(mp3 + tag + mp3)
    (made / "padded.mp3").write_bytes(mp3 + bytes(20000))
    (made / "padded.flac").write_bytes((made / "tone.flac").read_bytes() + bytes(40000))
    lengths = {"joined.mp3": 4, "padded.mp3": 2, "paused.webm": 2, "short.wmv": 2, "part.flac": 2}
    for name, seconds in (lengths | {"padded.flac": 4, "piped.wav": 4}).items():
        assert len(read_audio(Item(made / name), 16000)) / 16000 == pytest.approx(seconds, abs=0.3), name


@needs_ffmpeg
@pytest.mark.parametrize("name", ["varying.flac", "constant.mp3", "varying.ogg", "varying.webm"])
def test_an_unfinished_download_of_full_size_fails_by_name(made, name):
    data = (made / name).read_bytes()
    with pytest.raises(ItemError, match=f"{name} is cut off"):
        read_bytes_as(name, data[: len(data) // 2].ljust(len(data), b"\0"))


@needs_ffmpeg
@pytest.mark.parametrize("name", [name for name in MADE_BY if name.startswith("varying")])
def test_a_whole_file_of_varying_bit_rate_gets_no_notice_and_one_with_a_hole_fails(made, caplog, name):
    data = (made / name).read_bytes()
    assert len(read_bytes_as(name, data)) / 16000 == pytest.approx(5, abs=0.1)
    assert not caplog.records
    start, size = len(data) // 3, len(data) // 4
    with pytest.raises(ItemError, match=f"{name} is (cut off or )?damaged"):
        read_bytes_as(name, data[:start] + bytes(size) + data[start + size :])


@needs_ffmpeg
def test_joined_recordings_of_different_formats_are_read_to_the_end(made):
    both = (made / "stereo.aac").read_bytes() + (made / "mono.aac").read_bytes()
    assert len(read_bytes_as("both.aac", both)) / 16000 == pytest.approx(2, abs=0.2)


@needs_ffmpeg
def test_sound_in_an_unknown_codec_fails_by_name(made):
    data = (made / "varying.webm").read_bytes().replace(b"A_OPUS", b"A_NONE")
    with pytest.raises(ItemError, match=r"a\.webm"):
        read_bytes_as("a.webm", data)


@pytest.mark.parametrize("text", ["<html>Not found</html>", "ffconcat version 1.0\nfile other.wav\n"])
def test_what_is_not_sound_fails_by_name_and_opens_no_other_file(tmp_path, text):
    write_wav(tmp_path / "other.wav", tone(0.5, 16000), 16000)
    (tmp_path / "a.mp3").write_text(text)
    with pytest.raises(ItemError, match=r"Cannot read sound from a\.mp3"):
        read_audio(Item(tmp_path / "a.mp3"), 16000)


def test_an_offset_does_not_hide_that_channels_cancel(tmp_path, caplog):
    item = write_wav(tmp_path / "a.wav", tone(0.5, 16000)[:, None] * [0.1, -0.1] + 0.3, 16000)
    assert_is_the_tone(abs(read_audio(item, 16000) - 0.3) * 10 * np.sign(tone(0.5, 16000), dtype="f4"), 1e-3)
    assert "cancel" in caplog.text


def test_a_whole_wav_whose_header_overstates_its_size_is_read(tmp_path):
    data = write_wav(tmp_path / "a.wav", tone(0.5, 16000), 16000).read_bytes()
    (tmp_path / "a.wav").write_bytes(data[:4] + struct.pack("<I", len(data) + 36) + data[8:])
    assert_is_the_tone(read_audio(Item(tmp_path / "a.wav"), 16000), 1e-3)


def test_a_stream_is_read_and_failing_storage_is_not_blamed_on_the_sound(tmp_path):
    data = write_wav(tmp_path / "a.wav", tone(9, 16000), 16000).read_bytes()

    class Stream(io.BytesIO):
        def seekable(self):
            return False

        seek = None

    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > len(data) // 2:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(size)

    def served_by(kind):
        return type("Remote", (Item,), {"open": lambda self: kind(data)})("a.wav")

    assert_is_the_tone(read_audio(served_by(Stream), 16000), 1e-3)
    with pytest.raises(OSError, match="Input/output"):
        read_audio(served_by(Failing), 16000)


@needs_ffmpeg
def test_samples_that_are_not_numbers_are_silence_with_a_notice(made, caplog):
    data = (made / "float.wav").read_bytes()[:-8] + struct.pack("<2f", np.nan, np.inf)
    assert read_bytes_as("a.wav", data)[-1] == 0
    assert [record.getMessage() for record in caplog.records] == [
        "a.wav has samples that are NaN or infinite. They are read as silence."
    ]


@needs_ffmpeg
def test_a_part_that_cannot_be_read_is_not_left_out(made):
    with pytest.raises(ItemError, match=r"both\.ogg"):
        read_bytes_as("both.ogg", (made / "varying.ogg").read_bytes() + (made / "other-rate.ogg").read_bytes())


@needs_ffmpeg
def test_the_first_of_several_tracks_is_used_with_a_notice(made, caplog):
    assert_is_the_tone(read_audio(Item(made / "tracks.mka"), 16000), 1e-3)
    assert [record.once for record in caplog.records] == [True]


@needs_ffmpeg
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_a_track_that_starts_after_the_picture_is_whole_and_on_the_files_clock(tmp_path, caplog, name):
    item = start_late(write_wav(tmp_path / "a.wav", tone(2, 16000), 16000), tmp_path / name, 8)
    assert len(read_audio(item, 16000, clock := Clock())) / 16000 == pytest.approx(2, abs=0.2)
    assert clock.time_of(np.array([0, 1.5])) == pytest.approx([8, 9.5], abs=0.1) and not caplog.records


@needs_ffmpeg
def test_the_clock_runs_on_through_a_pause_and_is_otherwise_that_of_the_samples(made):
    for name, expected in {"paused.webm": [0.5, 3.5], "tone.mp3": [0.5, 1.5], "varying.ogg": [0.5, 1.5]}.items():
        read_audio(Item(made / name), 16000, clock := Clock())
        assert clock.time_of(np.array([0.5, 1.5])) == pytest.approx(expected, abs=0.06), name


def test_the_clock_goes_on_where_a_files_times_start_anew():
    clock = Clock()
    for place, time in ((0, 0), (10, 10.05), (20, 0), (21, 1), (22, 7)):
        clock.note(place, time)
    assert clock.time_of(np.array([10, 21, 23])).tolist() == [10, 21, 28]
