"""Cut one input into parts that are items themselves: frames, pages, chunks, or what a handler says."""

_VIDEO_TYPES = "mp4 m4v mov mkv webm avi mpg mpeg mts m2ts wmv flv ogv 3gp mxf"
VIDEO_GLOBS = tuple(f"*.{extension}" for extension in _VIDEO_TYPES.split())
PAGED_GLOBS = ("*.pdf", "*.tif", "*.tiff")
