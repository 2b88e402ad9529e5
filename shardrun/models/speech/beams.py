"""A batched beam search on the device, with CTranslate2's rules, so that the two engines agree."""

from collections.abc import Callable

import torch
from torch import Tensor

Step = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Takes each row's new token, the earlier row that it continues, and the windows that are left if some have been
dropped. Returns the logarithms of the next token's chances."""


def beam_search(chances: Tensor, step: Step, beams: int, end: int, most: int) -> list[tuple[list[int], float]]:
    """Return each window's best tokens and their mean score. `chances` are those of the first token.

    A window is finished once as many texts have ended as there are beams, or after the `most` tokens.
    """
    ended: list[list[tuple[list[int], float]]] = [[] for _ in range(len(chances))]
    windows, width = list(range(len(chances))), chances.shape[1]
    scores, texts = chances.new_zeros(len(windows), 1), chances.new_zeros(len(windows), 0, dtype=torch.long)
    for length in range(1, most + 1):
        # At most one candidate of each beam ends, so twice as many leave enough that go on.
        best, places = (scores.view(-1, 1) + chances).view(len(windows), -1).topk(2 * beams)
        rows = places // width + scores.shape[1] * torch.arange(len(windows), device=places.device)[:, None]
        ends = (tokens := places % width) == end
        which = (ends[:, :beams] | (length == most)).nonzero(as_tuple=True)
        if len(which[0]):
            found = torch.cat([texts[rows[which]], tokens[which][:, None]], 1).tolist()
            for at, text, score in zip(which[0].tolist(), found, best[which].tolist(), strict=True):
                if len(own := ended[windows[at]]) < beams:
                    own.append((text := text[: -1 if text[-1] == end else None], score / max(1, len(text))))
        left, kept = [at for at, window in enumerate(windows) if len(ended[window]) < beams], None
        if not left:
            break
        going_on = ends.byte().argsort(dim=1, stable=True)[:, :beams]
        scores, rows, tokens = (each.gather(1, going_on) for each in (best, rows, tokens))
        if 2 * len(left) <= len(windows):  # seldom, since dropping windows copies the others' keys and values
            kept, windows = torch.tensor(left, device=rows.device), [windows[at] for at in left]
            scores, rows, tokens = scores[kept], rows[kept], tokens[kept]
        texts = torch.cat([texts[rows.flatten()], tokens.view(-1, 1)], 1)
        chances = step(tokens.flatten(), rows.flatten(), kept)
    return [max(each, key=lambda pair: pair[1]) for each in ended]
