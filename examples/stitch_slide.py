"""Cut slides into tiles, segment each tile, and stitch the masks into one TIFF, with no slide held in memory.

shardrun --model examples/stitch_slide.py:Tissue --suffix .tif slides/ masks/

The slides here are plain TIFFs. For a scanner's own format, read the tiles with OpenSlide.
"""

import numpy as np
import tifffile

import shardrun

SIDE = 512


class Tissue(shardrun.PartsHandler):
    def parts(self, item):
        slide = tifffile.memmap(item.path, mode="r")
        for y in range(0, slide.shape[0], SIDE):
            for x in range(0, slide.shape[1], SIDE):
                tile = slide[y : y + SIDE, x : x + SIDE]
                yield {"x": x, "y": y, "width": tile.shape[1], "height": tile.shape[0]}, tile

    def load(self, tile):
        return np.array(tile.content)

    def predict(self, batch):
        return np.stack(batch).mean(3) < 200

    def join(self, item, parts, path):
        shape, masks = tifffile.memmap(item.path, mode="r").shape[:2], (mask.astype(np.uint8) for _, mask in parts)
        tifffile.imwrite(path, masks, shape=shape, dtype=np.uint8, tile=(SIDE, SIDE), compression="zlib")
