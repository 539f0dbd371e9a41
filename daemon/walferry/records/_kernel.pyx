# cython: language_level=3, cdivision=True, auto_pickle=False
"""The compiled kernel: a row's bytes become a record's bytes.

It decides nothing. A plan hands it templates, which are constant bytes with slots between them, and a
converter for each column. Input is read only through a Cursor, and output written only to a Buffer, so any
bytes either convert or raise ProtocolError. Each part below uses only those before it.

Copied rows are converted, and rows are hashed, without the GIL, so that several workers run at once.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_RawFree, PyMem_RawRealloc
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.math cimport NAN
from libc.stdint cimport INT64_MAX, INT64_MIN, int64_t, uint8_t, uint32_t, uint64_t
from libc.stdio cimport snprintf
from libc.stdlib cimport strtod, strtof
from libc.string cimport memchr, memcmp, memcpy, memmove, memset

# These only read objects that never change, and so need no GIL.
cdef extern from "Python.h" nogil:
    char* PyBytes_AS_STRING(object data)
    Py_ssize_t PyBytes_GET_SIZE(object data)
    PyObject* PyTuple_GET_ITEM(object items, Py_ssize_t index)
    Py_ssize_t PyTuple_GET_SIZE(object items)

import json
from decimal import Decimal
from time import time_ns

from walferry.errors import UnpublishableError
from walferry.protocol import ProtocolError
from walferry.sharing import shared

include "kernel/cursor.pxi"
include "kernel/buffer.pxi"
include "kernel/text.pxi"
include "kernel/numbers.pxi"
include "kernel/times.pxi"
include "kernel/converter.pxi"
include "kernel/change.pxi"
include "kernel/template.pxi"
include "kernel/calls.pxi"
include "kernel/header.pxi"
include "kernel/writer.pxi"
include "kernel/copied.pxi"
include "kernel/key_positions.pxi"
include "kernel/stream.pxi"
include "kernel/streamed.pxi"
include "kernel/digest.pxi"
include "kernel/json_digest.pxi"
include "kernel/wire_types.pxi"
include "kernel/binary_digest.pxi"
include "kernel/buckets.pxi"
