"""The list of merges that SentencePiece's and tiktoken's vocabularies imply."""

from collections.abc import Mapping


def derive_merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Both libraries join whichever neighbours make the best piece, however it is split.

    Among equals they take the leftmost, which then keeps growing: so longer left parts go first.
    """
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in ranks
        for cut in range(1, len(piece))
        if piece[:cut] in ranks and piece[cut:] in ranks
    ]
    return sorted(pairs, key=lambda pair: (ranks[pair[0] + pair[1]], -len(pair[0])))
