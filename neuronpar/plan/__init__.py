"""Pieces, the plans that intersect them, and the engine that runs those. Knows no model and no format."""

from neuronpar.plan.boxes import Move, crop, moves, narrow
from neuronpar.plan.piece import Piece, Shape, Tensor, whole
from neuronpar.plan.stores import (
    Checksum,
    Entry,
    File,
    Frame,
    Held,
    Memory,
    Reader,
    Scale,
    Slot,
    Store,
    View,
    Writer,
    row_major,
)

__all__ = [
    "Checksum",
    "Entry",
    "File",
    "Frame",
    "Held",
    "Memory",
    "Move",
    "Piece",
    "Reader",
    "Scale",
    "Shape",
    "Slot",
    "Store",
    "Tensor",
    "View",
    "Writer",
    "crop",
    "moves",
    "narrow",
    "row_major",
    "whole",
]
