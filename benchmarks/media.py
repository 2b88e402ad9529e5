"""Make PDFs, videos and sound, for the benchmarks and the tests."""

import textwrap
import wave
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def pdf(
    pages: Sequence[str], size: tuple[int, int] = (612, 792), is_encrypted: bool = False, padding: int = 0
) -> bytes:
    """A page for each text, which is ASCII without brackets. `padding` makes each page so many bytes heavier."""
    kids = " ".join(f"{4 + 2 * at} 0 R" for at in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    for at, text in enumerate(pages):
        lines = " ".join(f"({line}) '" for line in textwrap.wrap(text, 90))
        content = f"BT /F 11 Tf 13 TL 20 {size[1] - 20} Td {lines} ET{' ' * padding}"
        objects += [
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {size[0]} {size[1]}] /Contents {5 + 2 * at} 0 R "
            "/Resources << /Font << /F 3 0 R >> >> >>",
            f"<< /Length {len(content)} >>\nstream\n{content}\nendstream",
        ]
    lock = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'11' * 32}> /U <{'22' * 32}> >> /ID [<01> <01>]"
    body, offsets = bytearray(b"%PDF-1.4\n"), []
    for number, each in enumerate(objects, 1):
        offsets.append(len(body))
        body += f"{number} 0 obj\n{each}\nendobj\n".encode()
    table = "".join(f"{offset:010} 00000 n \n" for offset in offsets)
    trailer = f"<< /Size {len(objects) + 1} /Root 1 0 R {lock * is_encrypted} >>"
    ending = (
        f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n{table}trailer\n{trailer}\nstartxref\n{len(body)}\n%%EOF\n"
    )
    return bytes(body) + ending.encode()


def write_video(path: Path, frames: Iterable[NDArray[np.uint8]], rate: int | Fraction, **options: str) -> Path:
    """In H.264. `options` are the encoder's."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate, {"preset": "veryfast", **options})
        for number, pixels in enumerate(frames):
            if not number:
                stream.height, stream.width = pixels.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode(None))
    return path


def grey_frames(count: int, side: int = 32) -> Iterable[NDArray[np.uint8]]:
    """Frame n is grey at 10 x (n mod 25)."""
    return (np.full((side, side, 3), 10 * (number % 25), np.uint8) for number in range(count))


def babble(seconds: float, seed: int = 0) -> NDArray[np.float32]:
    """Vowels at the pace of syllables, at 16 kHz, which a voice detector takes for speech."""
    chance, time = np.random.default_rng(seed), np.arange(round(16000 * seconds)) / 16000
    marks = np.cumsum([0, *chance.uniform(0.12, 0.3, round(9 * seconds) + 1)])
    vowels = np.array([(730, 1090, 2440), (270, 2290, 3010), (530, 1840, 2480), (300, 870, 2240), (570, 840, 2410)])
    formants = [np.interp(time, marks, each) for each in chance.choice(vowels, len(marks)).T]
    pitch = np.interp(time, marks, chance.uniform(0.85, 1.2, len(marks))) * chance.uniform(110, 200)
    phase, sound = 2 * np.pi * pitch.cumsum() / 16000, np.zeros(len(time))
    for harmonic in range(1, 25):
        sound += (
            np.sin(harmonic * phase) * sum(1 / (1 + ((harmonic * pitch - f) / 90) ** 2) for f in formants) / harmonic
        )
    sound *= abs(np.cos(np.pi * np.interp(time, marks, np.arange(len(marks))))) ** 0.7
    return (0.5 * sound / abs(sound).max()).astype(np.float32)


def write_sound(path: Path, samples: NDArray[np.float32]) -> Path:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((32767 * samples).astype(np.int16).tobytes())
    return path
