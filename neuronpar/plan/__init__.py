"""Pieces, the plans that intersect them, and the engine that runs those. Knows no model and no format."""

from neuronpar.plan.boxes import Move, crop, moves, narrow
from neuronpar.plan.budget import Limits
from neuronpar.plan.cover import uncovered
from neuronpar.plan.piece import Piece, Shape, Tensor, whole
from neuronpar.plan.source import Difference, Source, check_members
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
    held_whole,
    require_readable,
    row_major,
)

__all__ = [
    "Checksum",
    "Difference",
    "Entry",
    "File",
    "Frame",
    "Held",
    "Limits",
    "Memory",
    "Move",
    "Piece",
    "Reader",
    "Scale",
    "Shape",
    "Slot",
    "Source",
    "Store",
    "Tensor",
    "View",
    "Writer",
    "check_members",
    "crop",
    "held_whole",
    "moves",
    "narrow",
    "require_readable",
    "row_major",
    "uncovered",
    "whole",
]
