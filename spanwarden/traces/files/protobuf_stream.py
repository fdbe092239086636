"""Splits an OTLP protobuf file of any size into small requests, without parsing its spans."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import IO, NamedTuple

from spanwarden.errors import InputError
from spanwarden.traces.otlp.protobuf import MAX_REQUEST_BYTES, Signal

# A request, a resource and a scope each keep their children in one length-delimited field.
_RESOURCES_TAG, _CHILDREN_TAG = 0x0A, 0x12
_FIXED_SIZES = {1: 8, 5: 4}
# A log record's times and severity; in a span, these fields have other wire types.
_LOG_TAGS = {0x09, 0x59, 0x10}
_CORRUPTION_MESSAGE = "the protobuf is truncated or corrupt"


class Chunk(NamedTuple):
    """A request, or a part of one, that consists of `prefix` and bytes of a file."""

    prefix: bytes
    content: bytes
    offset: int
    """The offset of `content`, if the file is seekable."""

    def add_header(self, tag: int, shared_fields: bytes = b"") -> Chunk:
        """Return `shared_fields` followed by the field `tag`, whose value is this chunk."""
        header = _encode_header(tag, len(self.prefix) + len(self.content))
        return self._replace(prefix=shared_fields + header + self.prefix)


def split_requests(file: IO[bytes], chunk_bytes: int) -> Iterator[Chunk]:
    """Yield requests of one resource each, splitting a resource that exceeds `chunk_bytes`.

    `file` may hold concatenated requests, since those form one valid request.
    """
    is_seekable = file.seekable()
    while tag := file.read(1):
        if tag[0] != _RESOURCES_TAG:
            raise InputError(_CORRUPTION_MESSAGE)
        tag_offset = file.tell() - 1 if is_seekable else 0
        size = _read_varint(file)
        start = file.tell() if is_seekable else 0
        if size <= chunk_bytes and is_seekable:
            # Reading the header again is faster than copying the content to prepend it.
            file.seek(tag_offset)
            yield Chunk(b"", read_exact_bytes(file, start + size - tag_offset), tag_offset)
            continue
        if size <= chunk_bytes:
            yield Chunk(_encode_header(_RESOURCES_TAG, size), read_exact_bytes(file, size), start)
            continue
        # Some exporters write the resource after its spans, so a seekable file is required.
        with nullcontext(file) if is_seekable else _copy_bytes(file, size, chunk_bytes) as source:
            if source.seek(0, io.SEEK_END) < start + size:
                raise InputError(_CORRUPTION_MESSAGE)
            for chunk in _split_message(source, start, start + size, chunk_bytes, levels=2):
                yield chunk.add_header(_RESOURCES_TAG)
            source.seek(start + size)


@contextmanager
def _copy_bytes(file: IO[bytes], size: int, chunk_bytes: int) -> Iterator[IO[bytes]]:
    """Yield a seekable file with the next `size` bytes of `file`."""
    import tempfile

    with tempfile.SpooledTemporaryFile(8 * chunk_bytes, prefix="spanwarden-") as copy:
        for offset in range(0, size, chunk_bytes):
            copy.write(read_exact_bytes(file, min(chunk_bytes, size - offset)))
        yield copy


def detect_signal(request: bytes) -> Signal:
    """Return the signal of `request`, determined from the fields of its first record."""
    tags = _find_first_record_tags(
        io.BytesIO(request), 0, len(request), [_RESOURCES_TAG, _CHILDREN_TAG, _CHILDREN_TAG]
    )
    return "logs" if tags & _LOG_TAGS else "traces"


def _find_first_record_tags(file: IO[bytes], start: int, end: int, path: list[int]) -> set[int]:
    if not path:
        return {tag for tag, *_ in _iter_fields(file, start, end)}
    for tag, _, content_start, field_end in _iter_fields(file, start, end):
        if tag == path[0] and (
            tags := _find_first_record_tags(file, content_start, field_end, path[1:])
        ):
            return tags
    return set()


def read_exact_bytes(file: IO[bytes], size: int) -> bytes:
    if size > MAX_REQUEST_BYTES:
        raise InputError(f"one record is larger than the limit of {MAX_REQUEST_BYTES >> 20} MB")
    data = file.read(size)
    if len(data) < size:
        raise InputError(_CORRUPTION_MESSAGE)
    return data


def _split_message(
    file: IO[bytes], start: int, end: int, chunk_bytes: int, levels: int
) -> Iterator[Chunk]:
    """Yield copies of the resource or scope in `file[start:end]`, each with some of its children.

    Every copy has all the other fields.
    """

    def read_range(field_start: int, field_end: int) -> bytes:
        file.seek(field_start)
        return read_exact_bytes(file, field_end - field_start)

    shared_fields = bytearray()
    child_ranges: list[list[int]] = []
    for tag, field_start, content_start, field_end in _iter_fields(file, start, end):
        if tag != _CHILDREN_TAG:
            shared_fields += read_range(field_start, field_end)
        elif (
            child_ranges
            and child_ranges[-1][2] == field_start
            and field_end - child_ranges[-1][0] <= chunk_bytes
        ):
            child_ranges[-1][2] = field_end
        else:
            child_ranges.append([field_start, content_start, field_end])
    for field_start, content_start, field_end in child_ranges:
        if field_end - field_start > chunk_bytes and levels > 1:
            for chunk in _split_message(file, content_start, field_end, chunk_bytes, levels - 1):
                yield chunk.add_header(_CHILDREN_TAG, bytes(shared_fields))
        else:
            yield Chunk(bytes(shared_fields), read_range(field_start, field_end), field_start)


def _iter_fields(file: IO[bytes], offset: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield the tag, start offset, content offset and end offset of each field up to `end`."""
    while offset < end:
        file.seek(offset)
        tag = _read_varint(file)
        if tag & 7 in _FIXED_SIZES:
            size = _FIXED_SIZES[tag & 7]
        elif tag & 7 in (0, 2) and tag > 7:
            number = _read_varint(file)
            size = number if tag & 7 else 0
        else:
            raise InputError(_CORRUPTION_MESSAGE)
        content_start = file.tell()
        if content_start + size > end:
            raise InputError(_CORRUPTION_MESSAGE)
        yield tag, offset, content_start, content_start + size
        offset = content_start + size


def _read_varint(file: IO[bytes]) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise InputError(_CORRUPTION_MESSAGE)


def _encode_header(tag: int, size: int) -> bytes:
    header = bytearray([tag])
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])
