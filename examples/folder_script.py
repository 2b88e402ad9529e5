"""A script that loads a model and runs it over a folder. It knows nothing of shardrun, which starts it once a batch.

shardrun --batch-size 50 --suffix .txt photos/ labels/ -- python examples/folder_script.py -i {in_dir} -o {out_dir}
"""

import argparse
from pathlib import Path

import timm
import torch
from PIL import Image

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("-i", type=Path, required=True)
    parser.add_argument("-o", type=Path, required=True)
    folders = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().to(device)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for path in sorted(folders.i.iterdir()):
        try:
            image = Image.open(path).convert("RGB")
        except OSError as error:
            print(f"Skipping {path.name}: {error}")
            continue
        with torch.inference_mode():
            best = int(model(prepare(image)[None].to(device)).argmax())
        (folders.o / f"{path.stem}.txt").write_text(timm.data.ImageNetInfo().index_to_description(best))
