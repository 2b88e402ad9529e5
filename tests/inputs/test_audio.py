import errno
import io
import struct
import subprocess

import numpy as np
import pytest

from shardrun import Item
from shardrun.errors import ItemError
from shardrun.inputs.decode.audio import read_audio
from tests.models.hf.support import needs_ffmpeg, tone, write_wav


def assert_is_the_tone(samples, tolerance):
    assert samples.dtype == np.float32
    np.testing.assert_allclose(samples[1000:7000], tone(0.5, 16000)[1000:7000], atol=tolerance)


@pytest.mark.parametrize("rate", [8000, 11025, 16000, 22050, 44100, 44101, 48000, 192000])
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


def convert(folder, name, *options, seconds=0.5, rate=44100):
    stereo = write_wav(folder / "source.wav", tone(seconds, rate)[:, None] * [1, 1], rate)
    subprocess.run(["ffmpeg", "-v", "error", "-i", stereo, *options, folder / name], check=True)
    return folder / name


@needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "codec"), [("-a:b.flac", "flac"), ("a.m4a", "aac"), ("a.wav", "pcm_mulaw"), ("a.mp3", "libmp3lame")]
)
def test_other_formats_are_read_with_no_program(tmp_path, monkeypatch, caplog, name, codec):
    path = convert(tmp_path, name, "-c:a", codec)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_is_the_tone(read_audio(Item(path), 16000), 0.05)
    assert not caplog.records


@needs_ffmpeg
@pytest.mark.parametrize("name", ["a.flac", "a.mp3", "a.aiff", "a.m4a", "a.opus", "a.webm"])
def test_a_cut_off_file_fails_by_name(tmp_path, name):
    path = convert(tmp_path, name, seconds=4)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.raises(ItemError, match=f"{name} is cut off"):
        read_audio(Item(path), 16000)


@needs_ffmpeg
def test_files_that_have_lost_nothing_are_read_though_they_look_odd(tmp_path):
    mp3 = convert(tmp_path, "a.mp3", "-write_xing", "0", seconds=2).read_bytes()
    tag = b"ID3\3\0\0\0\1\0\0" + np.random.default_rng(0).bytes(2**14)
    (tmp_path / "joined.mp3").write_bytes(mp3 + tag + mp3)
    (tmp_path / "padded.mp3").write_bytes(mp3 + bytes(20000))
    convert(tmp_path, "paused.webm", "-af", "aselect='not(between(t,1,3))'", seconds=4)
    convert(tmp_path, "short.wmv", "-f", "lavfi", "-i", "color=s=32x32:d=9", seconds=2)
    flac = convert(tmp_path, "a.flac", seconds=4)
    subprocess.run(["ffmpeg", "-v", "error", "-i", flac, "-t", "2", "-c", "copy", tmp_path / "part.flac"], check=True)
    (tmp_path / "padded.flac").write_bytes(flac.read_bytes() + bytes(40000))
    piped = subprocess.check_output(["ffmpeg", "-v", "error", "-i", flac, "-c:a", "adpcm_ms", "-f", "wav", "-"])
    (tmp_path / "piped.wav").write_bytes(piped)
    lengths = {"joined.mp3": 4, "padded.mp3": 2, "paused.webm": 2, "short.wmv": 2, "part.flac": 2}
    for name, seconds in (lengths | {"padded.flac": 4, "piped.wav": 4}).items():
        assert len(read_audio(Item(tmp_path / name), 16000)) / 16000 == pytest.approx(seconds, abs=0.3)


@needs_ffmpeg
@pytest.mark.parametrize("name", ["a.flac", "a.mp3", "a.ogg", "a.webm"])
def test_an_unfinished_download_of_full_size_fails_by_name(tmp_path, name):
    data = (path := convert(tmp_path, name, *QUIET_THEN_LOUD, seconds=9)).read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.raises(ItemError, match=f"{name} is cut off"):
        read_audio(Item(path), 16000)


@needs_ffmpeg
def test_a_flac_file_with_a_hole_fails(tmp_path):
    data = (path := convert(tmp_path, "a.flac", seconds=12)).read_bytes()
    third = len(data) // 3
    path.write_bytes(data[:third] + bytes(third) + data[2 * third :])
    with pytest.raises(ItemError, match="damaged"):
        read_audio(Item(path), 16000)


@needs_ffmpeg
def test_joined_recordings_of_different_formats_are_read_to_the_end(tmp_path):
    parts = convert(tmp_path, "a.aac", seconds=1), convert(tmp_path, "b.aac", "-ac", "1", seconds=1)
    (tmp_path / "both.aac").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert len(read_audio(Item(tmp_path / "both.aac"), 16000)) / 16000 == pytest.approx(2, abs=0.2)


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
def test_samples_that_are_not_numbers_are_silence_with_a_notice(tmp_path, caplog):
    path = convert(tmp_path, "a.wav", "-c:a", "pcm_f32le", rate=16000)
    path.write_bytes(path.read_bytes()[:-8] + struct.pack("<2f", np.nan, np.inf))
    assert read_audio(Item(path), 16000)[-1] == 0
    assert [record.getMessage() for record in caplog.records] == [
        "a.wav has samples that are NaN or infinite. They are read as silence."
    ]


QUIET_THEN_LOUD = ("-af", "aeval='gt(t,2)*(random(0)-0.5)':c=same")


@needs_ffmpeg
@pytest.mark.parametrize(
    "how", ["a.aac", "a.mp3 -q:a 2", "a.mp3 -q:a 2 -write_xing 0", "a.ogg", "a.opus", "a.webm", "a.flac -seekable 0"]
)
def test_a_whole_file_of_varying_bit_rate_gets_no_notice_and_one_with_a_hole_fails(tmp_path, caplog, how):
    path = convert(tmp_path, *how.split(), *QUIET_THEN_LOUD, seconds=5)
    assert len(read_audio(Item(path), 16000)) / 16000 == pytest.approx(5, abs=0.1)
    assert not caplog.records
    data, size = path.read_bytes(), path.stat().st_size
    path.write_bytes(data[: size // 3] + bytes(size // 4) + data[size // 3 + size // 4 :])
    with pytest.raises(ItemError, match=f"{path.name} is (cut off or )?damaged"):
        read_audio(Item(path), 16000)


@needs_ffmpeg
def test_a_part_that_cannot_be_read_is_not_left_out(tmp_path):
    parts = convert(tmp_path, "a.ogg", seconds=2), convert(tmp_path, "b.ogg", "-ar", "22050")
    (tmp_path / "both.ogg").write_bytes(b"".join(part.read_bytes() for part in parts))
    with pytest.raises(ItemError, match=r"both\.ogg"):
        read_audio(Item(tmp_path / "both.ogg"), 16000)


@needs_ffmpeg
def test_the_first_of_several_tracks_is_used_with_a_notice(tmp_path, caplog):
    path = convert(tmp_path, "a.mka", "-f", "lavfi", "-i", "anullsrc=d=2", "-map", "0", "-map", "1", "-c:a", "flac")
    assert_is_the_tone(read_audio(Item(path), 16000), 1e-3)
    assert [record.once for record in caplog.records] == [True]
