"""Export a fully convolutional net, and let the built-in `segment` task run it on images of any size.

python examples/segment_fcn.py fcn.pt2
shardrun --model fcn.pt2 --task segment -o mean=0.5 -o std=0.5 -o tile=256 photos/ masks/

The net here needs no training: it tells bright regions (class 1) from dark ones (class 0). Export yours the same way.
"""

import sys

import torch


def bright_or_dark() -> torch.nn.Module:
    blur = torch.nn.Conv2d(3, 2, kernel_size=5, padding=2, bias=False)
    with torch.no_grad():
        blur.weight[0], blur.weight[1] = -1 / 75, 1 / 75
    return blur.eval()


if __name__ == "__main__":
    free = dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)  # batch, height and width
    program = torch.export.export(bright_or_dark(), (torch.zeros(2, 3, 64, 96),), dynamic_shapes=[free])
    torch.export.save(program, sys.argv[1])
