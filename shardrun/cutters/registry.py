"""What is known of each kind of cutter without importing it, and which cutters a job has."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from shardrun.cutters.cutter import Cutter
from shardrun.formats.piece_file import Line
from shardrun.inputs.items import MAX_PIXELS
from shardrun.inputs.split.splitter import References
from shardrun.storage import Storage

if TYPE_CHECKING:
    from shardrun.remote.downloads import Downloads

_VIDEO_TYPES = "mp4 m4v mov mkv webm avi mpg mpeg mts m2ts wmv flv ogv 3gp mxf"
VIDEO_GLOBS = tuple(f"*.{extension}" for extension in _VIDEO_TYPES.split())
INNER_CUT = "inner_cut"
"""In a job's shape, the cutter of a model that joins its parts again. It changes no output, so runs may differ."""


class CutterSetup(NamedTuple):
    """What cutters are made from, for one piece."""

    shape: Mapping[str, Any]
    storage: Storage
    references: References
    downloads: Callable[[], "Downloads"] | None = None
    """None where nothing may be fetched."""
    threads: int = 2
    max_pixels: int = MAX_PIXELS
    user_cut: Callable[..., Any] | None = None
    """The function of --cut, where the user's code may run."""


@dataclass(frozen=True)
class CutterKind:
    name: str
    key: tuple[str, ...] = ()
    """The fields of a line that tell a part from the others of its whole. With none, a whole gives one part."""
    place: tuple[str, ...] = ()
    """The fields that say where a part is, in messages."""
    fields: tuple[str, ...] = ()
    """Those that every line has, and that --keep therefore cannot name."""
    text: str | None = None
    """The field that holds a part's content, if there is one."""
    option: str | None = None
    """The setting that chooses it. Otherwise the model does."""
    flag: str = ""
    takes: tuple[str, ...] = ()
    """The types of file that it cuts. Empty means those that the model takes."""
    gives: tuple[str, ...] = ()
    """The types of file that its parts can stand for. A built-in model must take one of them."""
    wrong_model: str = ""
    """What to say if it takes none."""
    can_seek: bool = False
    make: Callable[[CutterSetup], Cutter | None] = lambda setup: None
    """It returns None if the cutter needs the model, or something else that the setup lacks."""


KINDS: dict[str, CutterKind] = {}


def register(kind: CutterKind, name: str = "") -> None:
    """Cutters that options choose run in the order of their registration. The model's own comes last."""
    KINDS[name or kind.name] = kind


class Cutters:
    """The kinds of cutter that a job's rows or files go through, in order."""

    def __init__(self, shape: Mapping[str, Any]) -> None:
        self.kinds = [kind for kind in KINDS.values() if kind.option and shape.get(kind.option)]
        self.split_files = bool(shape.get("split") and self.kinds and not shape.get("from_"))
        """Whether --split is on the parts of files, and not on rows."""
        self.join: str | None = shape.get("join")
        """It is "own" if the handler joins its parts' results, and "asked" if --join or --suffix has them joined."""
        self.has_inner_cut, self.has_part_files = bool(shape.get(INNER_CUT)), bool(shape.get("part_files"))
        self.are_joined = bool(self.join or self.has_inner_cut) and not shape.get("split")
        """Whether each input has one output, which is joined from the results of its parts."""
        # One that is not registered here names its parts by a field of its own name.
        if name := shape.get("cut") or shape.get(INNER_CUT):
            self.kinds.append(KINDS.get(name) or CutterKind(name, key=(name,), place=(name,)))
        self.splitting = [kind for kind in self.kinds if kind.key]
        """Those that make many parts of one whole."""
        self.unit = self.splitting[-1].name if self.splitting else None
        self.has_user_cut = KINDS["--cut"] in self.kinds
        self.takes = next((kind.takes for kind in self.kinds if kind.takes), ())
        self.file_column: str | None = shape.get("from_")
        self._key = [name for kind in self.kinds for name in kind.key]
        self.place_fields = tuple(dict.fromkeys(name for kind in self.kinds for name in kind.place))
        self.own_fields = [name for kind in self.kinds for name in kind.fields]
        self.text_field = next((kind.text for kind in self.kinds if kind.text), None)

    def __iter__(self) -> Iterator[CutterKind]:
        return iter(self.kinds)

    def __bool__(self) -> bool:
        return bool(self.kinds)

    def key_of(self, line: Line) -> tuple[Hashable, ...]:
        return tuple(line[name] for name in self._key if name in line)


def _referenced(setup: CutterSetup) -> Cutter | None:
    from shardrun.cutters.referenced import Referenced

    if setup.references.are_urls and setup.downloads is None:
        return None
    return Referenced(setup.shape["from_"], setup.references, setup.storage, setup.downloads)


def _frames(setup: CutterSetup) -> Cutter:
    from shardrun.cutters.frames import Frames

    return Frames(setup.shape["frames"], setup.max_pixels, setup.threads)


def _pages(setup: CutterSetup) -> Cutter:
    from shardrun.cutters.pages import Pages

    return Pages(setup.shape["dpi"])


def _user_cut(setup: CutterSetup) -> Cutter | None:
    from shardrun.cutters.own import OwnParts

    return setup.user_cut and OwnParts(setup.user_cut, "--cut")


register(CutterKind("file", option="from_", flag="--from", make=_referenced))
register(
    CutterKind(
        "frame",
        key=("frame",),
        place=("time", "frame"),
        fields=("time", "frame"),
        option="frames",
        flag="--frames",
        takes=VIDEO_GLOBS,
        gives=("*.png",),
        wrong_model="--frames is for models of images. For the sound of videos, give --include '*.mp4' instead.",
        can_seek=True,
        make=_frames,
    )
)
register(
    CutterKind(
        "page",
        key=("page",),
        place=("page",),
        fields=("page",),
        option="pages",
        flag="--pages",
        takes=("*.pdf", "*.tif", "*.tiff"),
        gives=("*.png", "*.txt"),
        wrong_model="--pages is for models of images or text.",
        can_seek=True,
        make=_pages,
    )
)
register(
    CutterKind(
        "chunk",
        key=("start", "end"),
        place=("start", "end"),
        fields=("start", "end", "text"),
        text="text",
        flag="-o chunk",
    )
)
# Should another CPU cut a window a frame later, its times tell a resumed run that it differs, and a number would not.
register(CutterKind("window", key=("start", "end"), place=("start", "end")))
# A handler chooses its parts' fields itself, and these are the usual names for a place.
register(CutterKind("part", key=("part",), place=("time", "frame", "page", "start", "end", "part")))
register(replace(KINDS["part"], option="user_cut", flag="--cut", make=_user_cut), "--cut")
