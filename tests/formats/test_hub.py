"""Hub ids, through the real client and a Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

import neuronpar as npar
from neuronpar.storage import hub_files
from tests.support.folders import assert_same, load, snapshot

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").strip("/").split("/")
        _, name, action, revision, *path = [*parts, "revision", "main"] if len(parts) == 2 else parts
        files, headers = self.server.repos.get(name), {"X-Repo-Commit": COMMIT}
        status, body = 200, b""
        if files is None:
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif revision not in ("main", COMMIT):
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif action == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
                for n, x in files.items()
            ]
            body = json.dumps(tree).encode()
        elif action == "revision":
            body = json.dumps(
                {"id": f"me/{name}", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            ).encode()
        elif name == "gated":
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        else:
            body = files["/".join(path)]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
            self.server.asked.add("/".join(path))
            if self.server.ranges and (span := self.headers.get("Range")):
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                status, body = 206, body[first : last + 1]
            elif self.command == "GET":
                self.server.downloaded.add("/".join(path))
        self.send_response_only(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path):
    """Has `repos` to fill, the files that were `asked` for, and `run`, since the client reads its settings once."""
    pytest.importorskip("huggingface_hub")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environ = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }

        def run(*arguments, **more):
            command = [sys.executable, *map(str, arguments)]
            return subprocess.run(command, env=environ | more, capture_output=True, text=True, timeout=100)

        server.repos, server.asked, server.run = {}, set(), run
        server.ranges, server.downloaded = True, set()
        yield server
        server.shutdown()


def convert(hub, model_id, out, **environ):
    result = hub.run("-m", "neuronpar", "convert", model_id, out, "--no-fsync", **environ)
    assert result.returncode == 0, result.stderr
    return load(out)


def below(folder, files):
    return {f"{folder}/{name}": data for name, data in files.items()}


def test_second_copies_and_trainer_state_are_not_fetched(hub, tiny_checkpoint, out):
    files = snapshot(model := tiny_checkpoint())
    own = files | {"custom_generate/generate.py": b"pass", "notes [1].txt": b"notes"}
    others = dict.fromkeys(
        ["model.fp16.safetensors", "pytorch_model.bin", "optimizer.pt", "tf_model.h5"], b"x"
    )
    hub.repos["tiny"] = own | others | below("last-checkpoint", files) | below("fp32", files)
    assert_same(convert(hub, "me/tiny", out), load(model))
    assert hub.asked == set(own)


def test_a_look_downloads_nothing_and_a_conversion_only_what_it_uses(hub, tiny_checkpoint, out):
    model = tiny_checkpoint(layout=npar.HuggingFace(max_file_size="20kB"), vocab_size=4000)
    hub.repos["tiny"] = snapshot(model) | {"model-00001-of-00099.safetensors": b"stale"}
    assert "llama" in hub.run("-m", "neuronpar", "inspect", "me/tiny").stdout
    assert (
        "megatron (tp=2"
        in hub.run(
            "-m", "neuronpar", "convert", "me/tiny", out, "--dry-run", "--to", "megatron", "--tp", 2
        ).stdout
    )
    assert (
        "tp can be"
        in hub.run("-m", "neuronpar", "convert", "me/tiny", out, "--to", "neuron", "--tp", 5).stderr
    )
    assert not hub.downloaded
    assert_same(convert(hub, "me/tiny", out), load(model))
    assert hub.downloaded == set(snapshot(model))


def test_a_mirror_that_ignores_ranges_still_serves(hub, tiny_checkpoint, out):
    hub.repos["tiny"], hub.ranges = snapshot(model := tiny_checkpoint(vocab_size=4000)), False
    assert_same(convert(hub, "me/tiny", out), load(model))


def test_neuron_shards_in_a_subfolder_are_fetched_with_their_config(hub, tiny_checkpoint, out):
    hub.repos["zoo"] = below("a/tp2", snapshot(tiny_checkpoint(layout=npar.Neuron(tp=2))))
    hub.repos["zoo"] |= below("b", snapshot(tiny_checkpoint(seed=1)))
    assert "me/zoo/b" in hub.run("-m", "neuronpar", "inspect", "me/zoo").stderr
    assert_same(convert(hub, "me/zoo/a/tp2@main", out), load(tiny_checkpoint()))
    assert not any(name.startswith("b/") for name in hub.asked)


@pytest.mark.parametrize(
    ("model_id", "offline", "words"),
    [
        ("me/gated", "0", ["is gated", "HF_TOKEN"]),
        ("me/none", "0", ["no such repository", "private"]),
        ("me/gated@v9", "0", ["no such revision"]),
        ("me/gated/nope", "0", ["no folder nope"]),
        ("me/gated", "1", ["not in the cache"]),
    ],
)
def test_a_refusal_says_why(hub, model_id, offline, words):
    hub.repos["gated"] = {"config.json": b"{}", "model.safetensors": b"x"}
    message = hub.run("-m", "neuronpar", "inspect", model_id, HF_HUB_OFFLINE=offline).stderr
    assert all(word in message for word in words), message


def test_a_cache_with_no_readme_serves_offline(hub, tiny_checkpoint, out):
    hub.repos["tiny"] = snapshot(model := tiny_checkpoint()) | {"README.md": b"hello"}
    hub.run("-c", "import huggingface_hub as h; h.snapshot_download('me/tiny', ignore_patterns='*.md')")
    assert_same(convert(hub, "me/tiny", out, HF_HUB_OFFLINE="1"), load(model))


@pytest.mark.parametrize(
    ("kept", "passed_over"),
    [
        (
            "model.safetensors modules.json 1_Pooling/config.json 2_Dense/model.safetensors value_head.safetensors",
            "2_Dense/pytorch_model.bin onnx/model.onnx openvino/openvino_model.bin rust_model.ot "
            "best/model.safetensors",
        ),
        (
            "model-00001-of-00002.safetensors model.safetensors.index.json model-mtp.safetensors tokenizer.model",
            "consolidated.safetensors model.safetensors.index.fp16.json model.fp16-00001-of-00002.safetensors "
            "original/consolidated.00.pth checkpoint-5/config.json shards/model/dp_rank_00_tp_rank_00_pp_rank_00.pt",
        ),
        (
            "pytorch_model.bin adapter_model.safetensors",
            "adapter_model.bin flax_model.msgpack rng_state_0.pth",
        ),
        ("model.fp16.safetensors", "training_args.bin"),
        (
            "checkpoint-10/model.safetensors tokenizer.json",
            "checkpoint-9/model.safetensors checkpoint-10/optimizer.pt",
        ),
        ("shards/done shards/model/tp_rank_00_pp_rank_00.pt", "shards/optim/tp_rank_00_pp_rank_00.pt"),
    ],
)
def test_the_files_that_belong_to_a_model(kept, passed_over):
    assert sorted(hub_files.wanted(dict.fromkeys(f"{kept} {passed_over}".split(), 100))) == sorted(
        kept.split()
    )


def test_a_config_is_read_with_no_progress_bar(hub, tiny_checkpoint):
    files = snapshot(tiny_checkpoint())
    hub.repos |= {"tiny": files | {"tokenizer.json": b"{}"}, "bare": {"config.json": files["config.json"]}}
    result = hub.run("-m", "neuronpar", "inspect", "me/tiny", "--world-size", 2)
    assert "hub://me/tiny" in result.stdout and not result.stderr
    assert hub.asked == {"config.json"} and not hub.downloaded
    result = hub.run("-m", "neuronpar", "inspect", "me/bare", "--world-size", 2)
    assert "neuron --tp 2" in result.stdout and not result.stderr
    assert (
        "neuron --tp 2"
        in hub.run("-m", "neuronpar", "inspect", "me/tiny/config.json", "--world-size", 2).stdout
    )
