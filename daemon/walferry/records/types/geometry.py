"""Debezium's structs for geometric and PostGIS types. Most hold the shape as well-known binary (WKB)."""

import base64
import re
import struct
from collections.abc import Callable

from walferry.records._kernel import Kind
from walferry.records.formats.schemas import BYTES, DOUBLE, INT32, STRING, Schema
from walferry.records.types.mapping import TypeMapping

Struct = dict[str, object]

_LITTLE_ENDIAN = 1
_WKB_POINT, _WKB_LINE_STRING, _WKB_POLYGON = 1, 2, 3
_WKB_HAS_SRID = 0x20000000


def _schema(name: str, doc: str, version: int = 1, **fields: Schema) -> Schema:
    return Schema("struct", f"io.debezium.data.geometry.{name}", version, doc=doc, fields=fields)


_POINT = _schema("Point", "Geometry (POINT)", x=DOUBLE, y=DOUBLE, wkb=BYTES.or_null(), srid=INT32.or_null())
_CIRCLE = _schema("Circle", "Geometry (CIRCLE)", center=_POINT, radius=DOUBLE)
_LINE = _schema("Line", "Geometry (LINE)", a=DOUBLE, b=DOUBLE, c=DOUBLE)
_GEOGRAPHY = _schema("Geography", "Geography", wkb=BYTES, srid=INT32.or_null())
_EXTENSIONS = Schema("map", optional=True, members=(STRING, STRING))
_GEOMETRY = _schema("Geometry", "Geometry", 2, wkb=BYTES, srid=INT32.or_null(), extensions=_EXTENSIONS)


def _numbers(text: bytes) -> list[float]:
    return [float(number) for number in re.findall(rb"[^][(){}<>,]+", text)]


def _point_at(x: float, y: float) -> Struct:
    return {"x": x, "y": y, "wkb": struct.pack("<BIdd", _LITTLE_ENDIAN, _WKB_POINT, x, y), "srid": None}


def _point(text: bytes) -> Struct:
    x, y = _numbers(text)
    return _point_at(x, y)


def _circle(text: bytes) -> Struct:
    x, y, radius = _numbers(text)
    return {"center": _point_at(x, y), "radius": radius}


def _line(text: bytes) -> Struct:
    return dict(zip("abc", _numbers(text), strict=True))


def _figure(header: bytes, coordinates: list[float], **extensions: str) -> Struct:
    points = struct.pack(f"<I{len(coordinates)}d", len(coordinates) // 2, *coordinates)
    return {"wkb": header + points, "srid": None, "extensions": extensions}


def _line_string(coordinates: list[float], **extensions: str) -> Struct:
    return _figure(struct.pack("<BI", _LITTLE_ENDIAN, _WKB_LINE_STRING), coordinates, **extensions)


def _ring(coordinates: list[float], name: str) -> Struct:
    closed = coordinates if coordinates[:2] == coordinates[-2:] else coordinates + coordinates[:2]
    return _figure(struct.pack("<BII", _LITTLE_ENDIAN, _WKB_POLYGON, 1), closed, type=name)


def _box(text: bytes) -> Struct:
    right, top, left, bottom = _numbers(text)
    return _ring([right, top, right, bottom, left, bottom, left, top, right, top], "box")


def _segment(text: bytes) -> Struct:
    return _line_string(_numbers(text), type="lseg")


def _path(text: bytes) -> Struct:
    return _line_string(_numbers(text), type="path", closed="false" if text.startswith(b"[") else "true")


def _polygon(text: bytes) -> Struct:
    return _ring(_numbers(text), "polygon")


def _postgis(text: bytes) -> Struct:
    wkb = base64.b16decode(text)
    kind, srid = struct.unpack_from("<xIi" if wkb[:1] == b"\1" else ">xIi", wkb.ljust(9, b"\0"))
    return {"wkb": wkb, "srid": srid if kind & _WKB_HAS_SRID else None, "extensions": None}


def _mapping(schema: Schema, parse: Callable[[bytes], Struct], zero: Struct | None = None) -> TypeMapping:
    return TypeMapping(schema, Kind.VERBATIM, parse=parse, zero=zero)


MAPPINGS: dict[str, TypeMapping] = {
    "point": _mapping(_POINT, _point, zero=_point_at(0, 0)),
    "circle": _mapping(_CIRCLE, _circle),
    "line": _mapping(_LINE, _line),
    "box": _mapping(_GEOMETRY, _box),
    "lseg": _mapping(_GEOMETRY, _segment),
    "path": _mapping(_GEOMETRY, _path),
    "polygon": _mapping(_GEOMETRY, _polygon),
    "geometry": _mapping(_GEOMETRY, _postgis),
    "geography": _mapping(_GEOGRAPHY, _postgis),
}
