"""A batch as runs of requests with equally many new tokens, which is the form that Ferrule's paged ops take."""

from itertools import groupby
from typing import NamedTuple

from torch import Tensor


class Run(NamedTuple):
    tokens: slice
    block_table: Tensor
    seq_lens: Tensor

    def of(self, tensor: Tensor) -> Tensor:
        """The run's tokens, as `[requests, tokens of each, ...]`."""
        return tensor[self.tokens].unflatten(0, (len(self.seq_lens), -1))


def runs_of(query_starts: Tensor, block_table: Tensor, seq_lens: Tensor) -> list[Run]:
    runs, token, request = [], 0, 0
    for count, alike in groupby(query_starts.diff().tolist()):
        requests = slice(request, request + len(list(alike)))
        tokens = slice(token, token + count * (requests.stop - request))
        if count > 0:
            runs.append(Run(tokens, block_table[requests], seq_lens[requests]))
        token, request = tokens.stop, requests.stop
    return runs
