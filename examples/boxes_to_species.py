"""Find the animals in photos with a detector, then name each one's species with a classifier. It needs the extra hf.

shardrun --model hf:facebook/detr-resnet-50 -o threshold=0.9 photos/ boxes/
shardrun --cut examples/boxes_to_species.py:boxes photos/ species/
shardrun collect --flat --top 1 species/ species.csv
"""

import json
from pathlib import Path

import shardrun


def boxes(item):
    image = shardrun.read_image(item)
    for found in json.loads(Path("boxes", f"{item.name}.json").read_text()):
        box = found["box"]
        yield {"box": box, "kind": found["label"]}, image.crop((box["xmin"], box["ymin"], box["xmax"], box["ymax"]))
