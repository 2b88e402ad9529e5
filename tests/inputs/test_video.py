"""Frames against ffmpeg's own, from files that it has made."""

import json
import random
import re
import shutil
import subprocess
from fractions import Fraction

import numpy as np
import pytest

from benchmarks.media import grey_frames, write_video
from shardrun import Item, ItemError, read_image
from shardrun.inputs.cut.frames import Frames
from shardrun.inputs.decode import video

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
SOURCE = "-f lavfi -i testsrc2=size=96x64:rate=30000/1001:duration=7"
H264 = "-c:v libx264 -pix_fmt yuv420p -g 24 -bf 3"
GAPS = r"-vf select='not(between(n\,40\,110))*not(mod(n\,1+gt(n\,150)))' -fps_mode vfr"
MADE_BY = {
    "b-frames.mp4": f"{SOURCE} {H264}",
    "open-gop.mp4": f"{SOURCE} {H264} -x264-params open-gop=1:b-adapt=0:scenecut=0",
    "variable.mp4": f"{SOURCE} {GAPS} {H264}",
    "variable.mkv": f"{SOURCE} {GAPS} {H264}",
    "hevc.mov": f"{SOURCE} -c:v libx265 -pix_fmt yuv420p -x265-params keyint=24:log-level=0",
    "hd-colours.mp4": f"{SOURCE} {H264} -colorspace bt709",
    "full-range.mp4": f"{SOURCE} -c:v libx264 -pix_fmt yuvj420p",
    "vp9.webm": f"{SOURCE} -c:v libvpx-vp9 -g 40 -deadline realtime -cpu-used 8 -pix_fmt yuv420p",
    "stream.mts": f"{SOURCE} {H264} -f mpegts",
    "old.avi": f"{SOURCE} -c:v mpeg4 -q:v 3",
    "old.wmv": f"{SOURCE} -c:v wmv2 -q:v 3",
    "old.mpg": f"{SOURCE} -c:v mpeg2video -q:v 3",
    "old.flv": f"{SOURCE} -q:v 3",
    "rotated.mp4": "-i b-frames.mp4 -c copy -metadata:s:v rotate=90",
    "upside-down.mov": "-i b-frames.mp4 -c copy -metadata:s:v rotate=180",
    "trimmed.mp4": "-ss 1.3 -i b-frames.mp4 -c copy",
}


def ffmpeg(folder, words):
    return subprocess.run(["ffmpeg", "-y", *words], cwd=folder, capture_output=True, check=True)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")

    def make(name):
        if not (folder / name).exists():
            words = MADE_BY[name].split()
            if "b-frames.mp4" in words:
                make("b-frames.mp4")
            if words[-1].startswith("rotate=") and b"-display_rotation" in ffmpeg(folder, ["-h", "full"]).stdout:
                words = ["-display_rotation", words[-1].removeprefix("rotate="), *words[:-2]]
            ffmpeg(folder, [*words, name])
        return folder / name

    return make


def all_of_ffmpegs(path):
    done = ffmpeg(path.parent, f"-i {path} -vf showinfo -fps_mode passthrough -f rawvideo -pix_fmt rgb24 -".split())
    log = done.stderr.decode()
    unit = Fraction(re.search(r"config in time_base: (\d+/\d+)", log)[1])
    shown = re.findall(r" n: *\d+ pts: *(-?\d+) .* s:(\d+)x(\d+)", log)
    pixels = np.frombuffer(done.stdout, np.uint8).reshape(len(shown), int(shown[0][2]), int(shown[0][1]), 3)
    return [int(pts) * unit for pts, _, _ in shown], pixels


def frames_of(path, every, start=0, threads=1):
    return list(Frames(every, 10**8, threads).cut(Item(path), path.name, start))


@needs_ffmpeg
@pytest.mark.parametrize("name", MADE_BY)
def test_frames_equal_ffmpegs_at_the_same_times(made, name):
    times, pixels = all_of_ffmpegs(path := made(name))
    assert pixels.shape[1:3] == ((96, 64) if name == "rotated.mp4" else (64, 96))
    chance = random.Random(name)
    for every in ("all", 1.0, 0.3, 2.5, round(chance.uniform(0.05, 3), 2)):
        if every == "all":
            expected = list(range(len(times)))
        else:
            ticks = (Fraction(str(every)) * count for count in range(200))
            expected = sorted(
                {next(n for n, t in enumerate(times) if t >= tick) for tick in ticks if tick <= times[-1]}
            )
        start = chance.randrange(len(expected))
        for skipped, threads in ((0, 1), (start, 3)):
            found = frames_of(path, every, skipped, threads)
            assert [line["frame"] for line, _ in found] == expected[skipped:]
            for line, item in found:
                assert line["time"] == pytest.approx(float(times[line["frame"]]), abs=1e-6)
                assert np.abs(np.asarray(read_image(item), int) - pixels[line["frame"]]).max() <= 3, (every, line)


@needs_ffmpeg
def test_time_goes_on_where_timestamps_are_missing_or_jump_back(made, tmp_path):
    (joined := tmp_path / "joined.mts").write_bytes(2 * made("stream.mts").read_bytes())
    ffmpeg(tmp_path, f"{SOURCE} {H264} b-frames.avi".split())
    for path, count in ((joined, 420), (tmp_path / "b-frames.avi", 210)):
        times = [line["time"] for line, _ in frames_of(path, "all")]
        assert times == pytest.approx([number * 1001 / 30000 for number in range(count)], abs=1e-3)


def test_only_the_packets_that_a_chosen_frame_needs_are_decoded(tmp_path, monkeypatch):
    path, decoded = write_video(tmp_path / "a.mp4", grey_frames(1000), 25, g="25", sc_threshold="0"), []
    decode = video._decode
    monkeypatch.setattr(video, "_decode", lambda codec, packet: decoded.append(packet) or decode(codec, packet))
    assert len(frames_of(path, 10.0)) == 4 == sum(packet is not None for packet in decoded)
    decoded.clear()
    assert len(frames_of(path, "all", start=990)) == 10
    assert len(decoded) < 60


def test_a_video_with_one_keyframe_is_not_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(video, "_MOST_UNDECODED", 200)
    path = write_video(tmp_path / "a.mp4", grey_frames(300), 25, g="1000", sc_threshold="0")
    greys = [(line["frame"], read_image(item).getpixel((0, 0))[0]) for line, item in frames_of(path, 4.2)]
    assert greys == [(0, 0), (105, pytest.approx(50, abs=3)), (210, pytest.approx(100, abs=3))]


@needs_ffmpeg
@pytest.mark.parametrize(
    "name", ["b-frames.mp4", "variable.mkv", "vp9.webm", "old.avi", "old.wmv", "old.flv", "front.mp4"]
)
def test_a_cut_off_file_fails_by_name(made, tmp_path, name):
    ffmpeg(tmp_path, ["-i", made("b-frames.mp4"), *["-c", "copy", "-movflags", "faststart", "front.mp4"]])
    data = (made(name) if name in MADE_BY else tmp_path / name).read_bytes()
    (path := tmp_path / f"cut-{name}").write_bytes(data[: len(data) * 2 // 3])
    with pytest.raises(ItemError, match=f"cut-{name} is cut off"):
        frames_of(path, 1.0)


@needs_ffmpeg
@pytest.mark.parametrize("name", ["variable.mkv", "old.avi"])
def test_an_unfinished_download_of_full_size_fails_but_sound_may_outlast_the_video(made, tmp_path, name):
    data = made(name).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.raises(ItemError, match="is cut off or damaged: it ends after"):
        frames_of(tmp_path / name, 1.0)
    ffmpeg(
        tmp_path,
        ["-i", made(name), *["-f", "lavfi", "-i", "sine=d=20", "-c:v", "copy", "-c:a", "mp2"], f"longer-{name}"],
    )
    assert len(frames_of(tmp_path / f"longer-{name}", "all")) == len(frames_of(made(name), "all"))


@needs_ffmpeg
def test_what_holds_no_readable_video_fails_by_name(made, tmp_path):
    keys = f"-encryption_scheme cenc-aes-ctr -encryption_key {'1' * 32} -encryption_kid {'2' * 32}"
    ffmpeg(tmp_path, ["-i", made("b-frames.mp4"), "-c", "copy", *keys.split(), "locked.mp4"])
    ffmpeg(tmp_path, ["-f", "lavfi", "-i", "sine=d=1", "sound.mp4"])
    (tmp_path / "text.mp4").write_text(json.dumps(list(range(99))))
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "list.mp4").write_text(f"ffconcat version 1.0\nfile '{made('b-frames.mp4')}'\n")
    for name, words in {
        "locked": "locked.mp4 is encrypted",
        "sound": "no video",
        "text": "video",
        "empty": "is empty",
        "list": "video",
    }.items():
        with pytest.raises(ItemError, match=words) as raised:
            frames_of(tmp_path / f"{name}.mp4", 1.0)
        assert f"{name}.mp4" in str(raised.value)


def test_frames_past_the_pixel_limit_are_not_decoded(tmp_path, monkeypatch):
    monkeypatch.delattr(video, "_decode")
    with pytest.raises(ItemError, match="is 32 x 32, more than the limit of 1,000 pixels"):
        list(Frames(1.0, 1000, 1).cut(Item(write_video(tmp_path / "a.mp4", grey_frames(3), 25)), "a.mp4"))
