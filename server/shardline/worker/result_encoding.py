"""A `StepResult` from arrays. Making its messages one by one would take much of a GPU's step.

So this writes protobuf's wire format, a row of bytes for each message. Its varints may be padded to a fixed length.
"""

import numpy as np
from numpy.typing import NDArray

from shardline.proto import shard_pb2 as pb

_Bytes = NDArray[np.uint8]
_Integers = NDArray[np.integer]

_VARINT, _LENGTH, _FLOAT = 0, 2, 5


def one_token_each(
    sequences: _Integers,
    tokens: _Integers,
    logprobs: NDArray[np.float32],
    ranks: _Integers,
    top_ids: _Integers,
    top_logprobs: NDArray[np.float32],
) -> pb.StepResult:
    """The top tokens are [rows, n]. Those without a chance are left out."""
    top = _top_tokens(top_ids, top_logprobs) if top_ids.size else np.zeros((*top_ids.shape, 0), np.uint8)
    kept = (top_logprobs > -np.inf).repeat(top.shape[2], 1)
    top_bytes = kept.sum(1)

    def message(number: int, *parts: _Bytes) -> list[_Bytes]:
        """All of it but the top tokens, which come last."""
        return [_header(number, top_bytes + sum(part.shape[1] for part in parts)), *parts]

    token = message(
        pb.Output.TOKENS_FIELD_NUMBER,
        _varint(pb.Token.ID_FIELD_NUMBER, tokens),
        _float(pb.Token.LOGPROB_FIELD_NUMBER, logprobs),
        _varint(pb.Token.RANK_FIELD_NUMBER, ranks),
    )
    output = message(
        pb.StepResult.OUTPUTS_FIELD_NUMBER, _varint(pb.Output.SEQUENCE_FIELD_NUMBER, sequences, 10), *token
    )
    data = np.concatenate([*output, top.reshape(kept.shape)], 1)
    if not kept.all():
        data = data[np.concatenate([np.ones((len(data), data.shape[1] - kept.shape[1]), np.bool_), kept], 1)]
    return pb.StepResult.FromString(data.tobytes())


def _top_tokens(ids: _Integers, logprobs: NDArray[np.float32]) -> _Bytes:
    parts = _varint(pb.TopToken.ID_FIELD_NUMBER, ids), _float(pb.TopToken.LOGPROB_FIELD_NUMBER, logprobs)
    header = _header(pb.Token.TOP_FIELD_NUMBER, np.array(sum(part.shape[2] for part in parts)))
    return np.concatenate([np.broadcast_to(header, (*ids.shape, len(header))), *parts], 2)


def _header(number: int, lengths: _Integers) -> _Bytes:
    return _varint(number, lengths, 4, _LENGTH)


def _varint(number: int, values: _Integers, size: int = 5, wire_type: int = _VARINT) -> _Bytes:
    digits = (values.astype(np.uint64)[..., None] >> np.arange(0, 7 * size, 7, dtype=np.uint64)).astype(np.uint8)
    digits |= 128
    digits[..., -1] &= 127
    return _tagged(number, wire_type, digits)


def _float(number: int, values: NDArray[np.float32]) -> _Bytes:
    return _tagged(number, _FLOAT, values.astype("<f4")[..., None].view(np.uint8))


def _tagged(number: int, wire_type: int, payload: _Bytes) -> _Bytes:
    """Fields up to number 15 have a tag of one byte."""
    return np.concatenate([np.full((*payload.shape[:-1], 1), number << 3 | wire_type, np.uint8), payload], -1)
