"""Frames against ffmpeg's own, from files that it has made."""

import json
import random
import re
import shutil
import struct
import subprocess
from bisect import bisect_left
from fractions import Fraction

import av
import numpy as np
import pytest

from benchmarks.media import grey_frames, write_video
from shardrun import Item, ItemError, read_image
from shardrun.cutters.frames import FrameItem, Frames
from shardrun.inputs.decode import video

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
SOURCE = "-f lavfi -i testsrc2=size=96x64:rate=30000/1001:duration=7"
H264 = "-c:v libx264 -preset veryfast -pix_fmt yuv420p -g 24 -bf 3"
GAPS = r"-vf select='not(between(n\,40\,110))*not(mod(n\,1+gt(n\,150)))' -fps_mode vfr"
ENCODED = {
    "b-frames.mp4": H264,
    "open-gop.mp4": f"{H264} -x264-params open-gop=1:b-adapt=0:scenecut=0",
    "intra-refresh.mp4": f"{H264} -x264-params intra-refresh=1:bframes=0:keyint=8",
    "variable.mp4": f"{GAPS} {H264}",
    "variable.mkv": f"{GAPS} {H264}",
    "hevc.mov": "-c:v libx265 -preset veryfast -pix_fmt yuv420p -x265-params keyint=24:log-level=0",
    "hd-colours.mp4": f"-t 1 {H264} -colorspace bt709",
    "full-range.mp4": f"-t 1 {H264} -pix_fmt yuvj420p",
    "vp9.webm": "-c:v libvpx-vp9 -g 40 -deadline realtime -cpu-used 8 -pix_fmt yuv420p",
    "av1.mp4": "-c:v libaom-av1 -g 24 -usage realtime -cpu-used 8 -pix_fmt yuv420p",
    "mpeg4.mp4": "-c:v mpeg4 -q:v 3",
    "camera.mxf": "-q:v 3",
    "old.ogv": "-q:v 8",
    "stream.mts": f"{H264} -f mpegts",
    "old.avi": "-c:v mpeg4 -q:v 3",
    "old.wmv": "-c:v wmv2 -q:v 3",
    "old.mpg": "-c:v mpeg2video -q:v 3",
    "old.flv": "-q:v 3",
}
COMPARED = [*ENCODED, "fragments.mp4", "rotated.mp4", "upside-down.mov", "trimmed.mp4"]
KEYS = f"-encryption_scheme cenc-aes-ctr -encryption_key {'1' * 32} -encryption_kid {'2' * 32}"
RETAG = "-bsf:v h264_metadata=matrix_coefficients"


def ffmpeg(folder, *words):
    return subprocess.run(["ffmpeg", "-y", *" ".join(words).split()], cwd=folder, capture_output=True, check=True)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder of videos. Each call of ffmpeg makes many, since starting it costs more than most of them."""
    folder = tmp_path_factory.mktemp("videos")
    encoded = ENCODED | {"b-frames.avi": H264, "other-sets.mp4": f"{H264} -coder 0"}
    ffmpeg(folder, SOURCE, *(f"-threads 1 {options} {name}" for name, options in encoded.items()))
    copies = {
        "fragments.mp4": ("-i b-frames.mp4", "-movflags frag_keyframe+empty_moov"),
        "front.mp4": ("-i b-frames.mp4", "-movflags faststart"),
        "trimmed.mp4": ("-ss 1.3 -i b-frames.mp4", ""),
        "locked.mp4": ("-i b-frames.mp4", KEYS),
        "ycgco.mp4": ("-i b-frames.mp4", f"{RETAG}=8"),
        "reserved.mp4": ("-i b-frames.mp4", f"{RETAG}=3:colour_primaries=3:transfer_characteristics=3"),
        "vp9.mp4": ("-i vp9.webm", ""),
    }
    is_recent = b"-display_rotation" in ffmpeg(folder, "-h full").stdout
    for name, angle in (("rotated.mp4", 90), ("upside-down.mov", 180)):
        if is_recent:
            copies[name] = f"-display_rotation {angle} -i hd-colours.mp4", ""
        else:
            copies[name] = "-i hd-colours.mp4", f"-metadata:s:v rotate={angle}"
    outputs = (f"-map {at} -c copy {options} {name}" for at, (name, (_, options)) in enumerate(copies.items()))
    ffmpeg(folder, *(source for source, _ in copies.values()), *outputs)
    return folder


def all_of_ffmpegs(path):
    done = ffmpeg(path.parent, f"-i {path.name} -vf showinfo -fps_mode passthrough -f rawvideo -pix_fmt rgb24 -")
    log = done.stderr.decode()
    unit = Fraction(re.search(r"config in time_base: (\d+/\d+)", log)[1])
    shown = re.findall(r" n: *\d+ pts: *(-?\d+) .* s:(\d+)x(\d+)", log)
    pixels = np.frombuffer(done.stdout, np.uint8).reshape(len(shown), int(shown[0][2]), int(shown[0][1]), 3)
    return [int(pts) * unit for pts, _, _ in shown], pixels


def frames_of(path, every, start=0, threads=1):
    return list(Frames(every, 10**8, threads).cut(Item(path), path.name, start))


@needs_ffmpeg
@pytest.mark.parametrize("name", COMPARED)
def test_frames_equal_ffmpegs_at_the_same_times(made, name):
    times, pixels = all_of_ffmpegs(path := made / name)
    assert pixels.shape[1:3] == ((96, 64) if name == "rotated.mp4" else (64, 96))
    for every, start, threads in (("all", 0, 1), (0.3, 2, 3), (round(random.Random(name).uniform(0.5, 3), 2), 0, 1)):
        expected = list(range(len(times)))
        if every != "all":
            step = Fraction(str(every))
            expected = sorted({bisect_left(times, step * count) for count in range(times[-1] // step + 1)})
        found = frames_of(path, every, start, threads)
        assert [line["frame"] for line, _ in found] == expected[start:]
        assert [line["time"] for line, _ in found] == pytest.approx(
            [float(times[n]) for n in expected[start:]], abs=1e-6
        )
        for line, item in found[:: 7 if every == "all" else 1]:
            assert np.abs(np.asarray(read_image(item), int) - pixels[line["frame"]]).max() <= 3, (every, line)


@needs_ffmpeg
def test_time_goes_on_where_timestamps_are_missing_or_jump_back(made, tmp_path):
    (joined := tmp_path / "joined.mts").write_bytes(2 * (made / "stream.mts").read_bytes())
    for path, count in ((joined, 420), (made / "b-frames.avi", 210)):
        times = [line["time"] for line, _ in frames_of(path, "all")]
        assert times == pytest.approx([number * 1001 / 30000 for number in range(count)], abs=1e-3)


def assert_is_a_plain_decode(path):
    with av.open(path) as container:
        plain = [frame.to_ndarray() for frame in container.decode(video=0)]
    assert len(frames_of(path, "all")) == len(plain)
    for every, start, threads in (("0", len(plain) // 2, 1), ("1", 0, 3), ("0.3", 2, 1), ("0.7", 1, 3), ("1.7", 0, 1)):
        found = list(video.read_frames(Item(path), Fraction(every), start, 10**8, threads))
        assert found
        for number, _, frame in found:
            assert frame is not None, (every, start, number)
            assert np.array_equal(frame.to_ndarray(), plain[number]), (every, start, number)


@needs_ffmpeg
@pytest.mark.parametrize("name", ["mpeg4.mp4", "hevc.mov", "open-gop.mp4", "intra-refresh.mp4", "av1.mp4", "vp9.mp4"])
def test_an_index_that_calls_every_frame_a_keyframe_is_not_believed(made, tmp_path, name):
    before, table, after = (made / name).read_bytes().rpartition(b"stss")
    assert table
    (tmp_path / name).write_bytes(before + b"free" + after)
    assert_is_a_plain_decode(tmp_path / name)


@needs_ffmpeg
@pytest.mark.parametrize("name", ["open-gop.mp4", "hevc.mov"])
def test_frames_that_need_what_was_trimmed_away_are_neither_counted_nor_called_damaged(made, tmp_path, name):
    shutil.copy(made / name, tmp_path)
    outputs = "-map 0 -c copy a.mkv -map 0 -c copy a.mp4 -map 1 -ss 2 -copyinkf -c copy b.mkv"
    ffmpeg(tmp_path, f"-ss 2 -i {name} -i {name}", outputs)
    for trimmed in ("a.mkv", "a.mp4", "b.mkv"):
        assert_is_a_plain_decode(tmp_path / trimmed)


@needs_ffmpeg
@pytest.mark.parametrize("name", ["b-frames.mp4", "open-gop.mp4", "hevc.mov"])
def test_an_edit_list_of_several_stretches_is_followed(made, tmp_path, name):
    data = bytearray((made / name).read_bytes())
    edits = [(1500, 40040), (2000, 150150), (1000, 20020)]  # milliseconds, and the starts in the track's ticks
    at = data.rindex(b"elst")
    data[at + 8 : at + 24] = struct.pack(">I9I", 3, *(value for edit in edits for value in (*edit, 1 << 16)))
    for box in (b"elst", b"edts", b"trak", b"moov"):
        at = data.rindex(box) - 4
        data[at : at + 4] = (int.from_bytes(data[at : at + 4]) + 24).to_bytes(4)
    (tmp_path / name).write_bytes(data)
    assert_is_a_plain_decode(tmp_path / name)


@needs_ffmpeg
def test_parameter_sets_that_change_once_are_not_skipped(made, tmp_path):
    with av.open(tmp_path / "both.mp4", "w") as both, av.open(made / "b-frames.mp4") as first:
        stream, shift = both.add_stream_from_template(first.streams.video[0]), first.streams.video[0].duration
        with av.open(made / "other-sets.mp4") as second:
            record = second.streams.video[0].codec_context.extradata
            at = 8 + int.from_bytes(record[6:8])
            sets = b"\0\0" + record[6:at] + b"\0\0" + record[at + 1 : at + 3 + int.from_bytes(record[at + 1 : at + 3])]
            for source, offset, prefix in ((first, 0, b""), (second, shift, sets)):
                for count, packet in enumerate(each for each in source.demux() if each.size):
                    copy = av.Packet((b"" if count else prefix) + bytes(packet))
                    copy.stream, copy.time_base, copy.is_keyframe = stream, packet.time_base, packet.is_keyframe
                    copy.pts, copy.dts, copy.duration = packet.pts + offset, packet.dts + offset, packet.duration
                    both.mux(copy)
    assert_is_a_plain_decode(tmp_path / "both.mp4")


@needs_ffmpeg
@pytest.mark.parametrize("name", ["b-frames.mp4", "open-gop.mp4", "hevc.mov", "vp9.webm", "av1.mp4", "trimmed.mp4"])
def test_ordinary_files_are_skipped_through(made, monkeypatch, name):
    decoded, decode = [], video._decode
    monkeypatch.setattr(video, "_decode", lambda codec, packet: decoded.append(packet) or decode(codec, packet))
    assert len(frames_of(made / name, 5.0)) == 2
    assert len(decoded) < 60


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
    "name",
    [
        "b-frames.mp4",
        "variable.mkv",
        "old.avi",
        "old.wmv",
        "old.flv",
        "old.ogv",
        "front.mp4",
        "camera.mxf",
        "stream.mts",
    ],
)
def test_a_cut_off_file_fails_by_name(made, tmp_path, name):
    data = (made / name).read_bytes()
    (path := tmp_path / f"cut-{name}").write_bytes(data[: len(data) * 2 // 3 | 1])
    with pytest.raises(ItemError, match=f"cut-{name} is cut off"):
        frames_of(path, 1.0)


@needs_ffmpeg
@pytest.mark.parametrize(("name", "box"), [("b-frames.mp4", b"stco"), ("fragments.mp4", b"trun")])
def test_an_mp4_that_is_cut_off_within_its_index_fails(made, tmp_path, name, box):
    """FFmpeg may read such a file as a shorter one, and report nothing."""
    data = (made / name).read_bytes()
    (tmp_path / name).write_bytes(data[: data.rindex(box) - 4])
    with pytest.raises(ItemError, match=f"{name} is cut off"):
        frames_of(tmp_path / name, 1.0)


@needs_ffmpeg
@pytest.mark.parametrize("name", ["variable.mkv", "old.avi"])
def test_an_unfinished_download_of_full_size_fails_but_sound_may_outlast_the_video(made, tmp_path, name):
    data = (made / name).read_bytes()
    (tmp_path / name).write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.raises(ItemError, match="is cut off or damaged: it ends after"):
        frames_of(tmp_path / name, 1.0)
    ffmpeg(made, f"-i {name} -f lavfi -i sine=d=20 -c:v copy -c:a mp2 longer-{name}")
    assert len(frames_of(made / f"longer-{name}", "all")) == len(frames_of(made / name, "all"))


@needs_ffmpeg
@pytest.mark.parametrize(
    "name",
    ["vp9.webm", "variable.mkv", "fragments.mp4", "mpeg4.mp4", "stream.mts", "camera.mxf", "old.avi", "old.ogv"],
)
def test_a_file_that_lacks_a_stretch_fails_by_name(made, tmp_path, name):
    data = (made / name).read_bytes()
    third = len(data) // 3
    (tmp_path / name).write_bytes(data[:third] + bytes(third) + data[2 * third :])
    with pytest.raises(ItemError, match=f"{name} (is (cut off or )?damaged|as a video: Invalid data)"):
        frames_of(tmp_path / name, 1.0)


@needs_ffmpeg
def test_a_pause_a_time_lapse_and_padding_are_not_a_missing_stretch(tmp_path):
    sources = "sine=d=9:r=22050", "testsrc2=size=640x480:rate=1/2:duration=12", "testsrc2=s=176x144:r=2:d=4"
    made_by = {"padded.mts": ("-map 3 -c:v libx264 -muxrate 2M -f mpegts", 8)}
    for ending in ("mkv", "mts", "flv", "avi", "wmv"):
        made_by[f"pause.{ending}"] = f"-map 0 -map 1 {GAPS} -c:a mp3 -compression_level 9", 110
        made_by[f"lapse.{ending}"] = "-map 2 -q:v 1", 6
    outputs = (f"{options} {name}" for name, (options, _) in made_by.items())
    ffmpeg(tmp_path, SOURCE, *(f"-f lavfi -i {source}" for source in sources), *outputs)
    for name, (_, count) in made_by.items():
        found = frames_of(tmp_path / name, "all")
        assert len(found) == pytest.approx(count, abs=1), name
        assert all(isinstance(item, FrameItem) for _, item in found), name


@needs_ffmpeg
@pytest.mark.parametrize("name", ["b-frames.mp4", "open-gop.mp4", "mpeg4.mp4", "hevc.mov"])
@pytest.mark.parametrize("every", ["all", 0.2])
def test_frames_that_depend_on_a_damaged_one_are_errors_and_the_rest_are_right(made, tmp_path, name, every):
    data = bytearray((made / name).read_bytes())
    with av.open(made / name) as container:
        packets = [packet for packet in container.demux() if packet.size]
    at = next(at for at in range(60, 99) if packets[at].is_keyframe)
    lost = next(packet for packet in packets[at:] if packet.pts > packets[at].pts)
    kept = 0 if name == "hevc.mov" else lost.size // 2  # its decoder notices little else
    data[lost.pos + kept : lost.pos + lost.size] = bytes(lost.size - kept)
    (tmp_path / name).write_bytes(data)
    pairs = list(zip(frames_of(tmp_path / name, every), frames_of(made / name, every), strict=True))
    good = [(found, right) for (_, found), (_, right) in pairs if not isinstance(found, ItemError)]
    assert 0.8 * len(pairs) < len(good) < len(pairs)
    assert all(read_image(found) == read_image(right) for found, right in good)


def hdr_frame(srgb, curve):
    """One colour, with white at 203 nits."""
    light = ((np.array(srgb) / 255 + 0.055) / 1.055) ** 2.4
    nits = 203 * np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]) @ light
    weights = np.array([0.2627, 0.678, 0.0593])
    if curve == "PQ":
        power = (nits / 10000) ** (1305 / 8192)
        signal = ((107 / 128 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
    else:
        scene = nits / 1000 * (weights @ nits / 1000) ** (-1 / 6)
        signal = [(3 * e) ** 0.5 if e < 1 / 12 else 0.178833 * np.log(12 * e - 0.284669) + 0.559911 for e in scene]
    luma = weights @ signal
    codes = 64 + 876 * luma, 512 + 896 * (signal[2] - luma) / 1.8814, 512 + 896 * (signal[0] - luma) / 1.4746
    frame = av.VideoFrame(32, 32, "yuv420p10le")
    for plane, code in zip(frame.planes, codes, strict=True):
        plane.update(np.full(plane.buffer_size // 2, round(code), "<u2").tobytes())
    frame.color_trc, frame.color_primaries, frame.colorspace = 16 if curve == "PQ" else 18, 9, 9
    return FrameItem("a", frame, 1)


@pytest.mark.parametrize("curve", ["PQ", "HLG"])
def test_hdr_keeps_ordinary_colours_and_the_order_of_highlights(curve):
    for colour in np.random.default_rng(0).integers(50, 220, (30, 3)):
        assert read_image(hdr_frame(colour, curve)).getpixel((9, 9)) == pytest.approx(colour, abs=6)
    greys = [read_image(hdr_frame([grey] * 3, curve)).getpixel((9, 9))[0] for grey in (255, 300, 480)]
    assert 235 < greys[0] < greys[1] < greys[2]
    assert hdr_frame([99] * 3, curve).padded_pixels(10**6) is None


@needs_ffmpeg
def test_colours_that_cannot_be_read_fail_by_name_and_reserved_tags_are_ignored(made):
    with pytest.raises(ItemError, match=r"ycgco\.mp4 stores its colours as YCgCo"):
        frames_of(made / "ycgco.mp4", 9.0)
    found, right = (frames_of(path, 9.0)[0].subject for path in (made / "reserved.mp4", made / "b-frames.mp4"))
    assert read_image(found) == read_image(right)


@needs_ffmpeg
def test_what_holds_no_readable_video_fails_by_name(made, tmp_path):
    shutil.copy(made / "locked.mp4", tmp_path)
    ffmpeg(tmp_path, "-f lavfi -i sine=d=0.1 sound.mp4")
    (tmp_path / "text.mp4").write_text(json.dumps(list(range(99))))
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "list.mp4").write_text(f"ffconcat version 1.0\nfile '{made / 'b-frames.mp4'}'\n")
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
