"""Unity's side of the wire format, written out byte by byte so that it shares no mistake with Canter's."""

import struct
import zlib


def varint(number):
    number &= 2**64 - 1
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*out, number])


def number(field, value):
    return varint(field << 3) + varint(int(value)) if value else b""


def real(field, value):
    return varint(field << 3 | 5) + struct.pack("<f", value) if value else b""


def block(field, data):
    data = data.encode() if isinstance(data, str) else data
    return varint(field << 3 | 2) + varint(len(data)) + data


def numbers(field, values):
    return block(field, b"".join(varint(int(value)) for value in values)) if values else b""


def reals(field, values):
    return block(field, struct.pack(f"<{len(values)}f", *values)) if values else b""


def read_varint(data, at):
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1


def fields(data):
    """Each field's values, by number."""
    found, at = {}, 0
    while at < len(data):
        tag, at = read_varint(data, at)
        size, at = (4, at) if tag & 7 == 5 else read_varint(data, at)
        found.setdefault(tag >> 3, []).append(data[at : at + size] if tag & 7 else size)
        at += size if tag & 7 else 0
    return found


def read_reals(message, field):
    data = b"".join(message.get(field, []))
    return list(struct.unpack(f"<{len(data) // 4}f", data))


def read_numbers(message, field):
    data, at, values = b"".join(message.get(field, [])), 0, []
    while at < len(data):
        value, at = read_varint(data, at)
        values.append(value)
    return values


def png(planes):
    """From three [height][width] planes of bytes."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    lines = [bytes([0, *(x for pixel in zip(*rows, strict=True) for x in pixel)]) for rows in zip(*planes, strict=True)]
    header = struct.pack(">IIBBBBB", len(planes[0][0]), len(planes[0]), 8, 2, 0, 0, 0)
    # Stored without compression, so that pixels can spell anything, a PNG's signature too.
    body = zlib.compress(b"".join(lines), 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", body) + chunk(b"IEND", b"")


def observation(shape, values=(), pngs=b"", mapping=(), axes=(), name=""):
    data = number(2, 1) + block(3, pngs) if pngs else block(4, reals(1, values))
    return numbers(1, shape) + data + numbers(5, mapping) + numbers(6, axes) + (block(8, name) if name else b"")


def agent_info(id, observations, reward=0, done=False, truncated=False, forbidden=(), group=0, group_reward=0):
    head = real(7, reward) + number(8, done) + number(9, truncated) + number(10, id) + numbers(11, forbidden)
    return head + b"".join(block(13, each) for each in observations) + number(14, group) + real(15, group_reward)


def brain(name, continuous=0, branches=(), legacy=False):
    if legacy:
        return numbers(3, branches or [continuous]) + number(6, bool(continuous)) + block(7, name)
    spec = number(1, continuous) + number(2, len(branches)) + numbers(3, branches)
    return block(7, name) + number(8, True) + block(9, spec)


def demo(parameters, pairs, version=1):
    """A `.demo` file from (AgentInfo, AgentAction) pairs."""
    meta = number(1, version) + block(2, "Made") + number(3, len(pairs))
    messages = [parameters, *(block(1, info) + block(2, action) for info, action in pairs)]
    return (varint(len(meta)) + meta).ljust(33, b"\0") + b"".join(varint(len(m)) + m for m in messages)


def read_demo(data):
    """A `.demo` file's BrainParameters and AgentInfos, as bytes."""
    size, at = read_varint(data, 0)
    count, at, messages = fields(data[at : at + size])[3][0], 33, []
    for _ in range(count + 1):
        size, at = read_varint(data, at)
        messages.append(data[at : at + size])
        at += size
    return messages[0], [fields(pair)[1][0] for pair in messages[1:]]
