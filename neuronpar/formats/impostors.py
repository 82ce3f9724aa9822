"""Recognizes what people find in place of the file that they meant to download."""

from __future__ import annotations

from neuronpar.errors import CheckpointError


def refuse(name: str, head: bytes) -> None:
    """Raises if `head`, the start of a file that did not parse, shows what the file is instead."""
    if not head:
        raise CheckpointError(f"{name} is empty (0 bytes); download or save it again")
    text = head[:1024].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        raise CheckpointError(
            f"{name} is a Git LFS pointer, not the file itself; "
            "fetch that with `git lfs pull` or `hf download`"
        )
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<!--")):
        raise CheckpointError(
            f"{name} is an HTML or XML page, probably a server's error or login page; check the address "
            "and your access, then download it again, for example with `hf download`"
        )
