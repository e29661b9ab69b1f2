"""A rank's share of a GGUF matrix."""

from torch import Tensor

from ferrule.runtime.quant_type import QuantType, width_of


def own_rows(data: Tensor, rows: int, rank: int, ranks: int, name: str) -> Tensor:
    """Where there are fewer shares than ranks, as of key heads, neighbours have the same."""
    shares, rest = divmod(len(data), rows)
    if rest or shares == 0 or ranks % shares:
        raise ValueError(f"{name} has {len(data)} rows in the GGUF file, which do not give {ranks} ranks {rows} each")
    return data.narrow(0, rank * shares // ranks * rows, rows)


def own_columns(data: Tensor, qtype: QuantType, width: int, rank: int, ranks: int, name: str) -> Tensor:
    """`data` is bytes, and `width` the share's values."""
    found = width_of(data.shape[1], qtype)
    if found != width * ranks:
        raise ValueError(f"{name} has rows of {found} values in the GGUF file, and of {width * ranks} in the config")
    if width % qtype.block_size:
        raise ValueError(
            f"{name} cannot be cut for {ranks} ranks: each would get {width} values of a row, and {qtype.name} has "
            f"blocks of {qtype.block_size}. Use a smaller tensor-parallel size, or pipeline parallelism."
        )
    return data.chunk(ranks, 1)[rank]
