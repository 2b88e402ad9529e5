from shardrun.formats.subtitles import subtitles

CUES = [(0, 1.5, " Hello."), (2, 3, " "), (3599.9996, 3661.25, "a\n\n<b> --> c & d")]


def test_srt():
    expected = "1\n00:00:00,000 --> 00:00:01,500\nHello.\n\n2\n01:00:00,000 --> 01:01:01,250\na <b> -> c & d\n\n"
    assert subtitles(CUES, "srt") == expected


def test_vtt():
    cues = "00:00:00.000 --> 00:00:01.500\nHello.\n\n01:00:00.000 --> 01:01:01.250\na &lt;b&gt; --&gt; c &amp; d\n\n"
    assert subtitles(CUES, "vtt") == f"WEBVTT\n\n{cues}"
