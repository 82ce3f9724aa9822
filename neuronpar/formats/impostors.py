"""Recognizes what people find in place of the file that they meant to download."""

from __future__ import annotations

import shlex

from neuronpar.errors import CheckpointError

_COMPRESSED = (b"\x1f\x8b\x08", b"\xfd7zXZ\x00", b"\x28\xb5\x2f\xfd")  # gzip, xz and zstd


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
    if head.startswith(b"GGUF"):
        raise CheckpointError(
            f"{name} is a GGUF file, which is not read here. Give the model that it was made from, or load it "
            "with transformers' from_pretrained(..., gguf_file=...) and save that"
        )
    is_tar = head[257:262] == b"ustar"
    if is_tar or head.startswith(_COMPRESSED):
        if not (is_tar or name.endswith((".nemo", ".tgz")) or ".tar." in name):
            raise CheckpointError(f"{name} is compressed; decompress it first")
        raise CheckpointError(
            f"{name} is a tar archive. Unpack it into an empty folder with `tar -C FOLDER -xf {shlex.quote(name)}`, "
            "and give that folder"
        )
