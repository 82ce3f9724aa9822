"""Whole jobs from and to a real S3 server."""

import tempfile

import pytest

import neuronpar as npar
from tests.support.folders import assert_same, load, snapshot

MIB = 1 << 20


@pytest.fixture
def objects(s3_server, bucket):
    """What another client finds in the bucket, below a prefix."""

    def read(prefix):
        name = bucket.removeprefix("s3://")
        keys = [
            item["Key"] for item in s3_server.list_objects_v2(Bucket=name, Prefix=prefix).get("Contents", ())
        ]
        return {
            key.removeprefix(prefix): s3_server.get_object(Bucket=name, Key=key)["Body"].read()
            for key in keys
        }

    return read


def down(name):
    """A fault for every upload of a file of that name."""
    return lambda method, path: 500 if method == "PUT" and path.endswith(name) else None


@pytest.fixture(scope="module")
def large(tiny_checkpoint):
    """25 MB, nearly all in tensors that are cut by rows."""
    return tiny_checkpoint(vocab_size=24_000, hidden_size=256)


@pytest.mark.parametrize("layout", [npar.Neuron(tp=2), npar.Megatron(tp=2)], ids=str)
def test_there_and_back_gives_the_bytes_of_a_local_run(tiny_checkpoint, bucket, objects, out, layout):
    model = tiny_checkpoint(num_hidden_layers=1)
    npar.convert(model, out, layout)
    npar.convert(model, f"{bucket}/run [1]/shards", layout)
    assert objects("run [1]/shards/") == snapshot(out)
    npar.convert(f"{bucket}/run [1]/shards", f"{bucket}/back")
    assert objects("back/")["model.safetensors"] == (model / "model.safetensors").read_bytes()
    assert npar.verify(f"{bucket}/back", f"{bucket}/run [1]/shards")


def test_requests_are_large_and_nothing_is_kept_locally(large, bucket, line, out, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    size = (large / "model.safetensors").stat().st_size
    npar.convert(large, f"{bucket}/model")
    parts = sorted(size for _, path, size in line.log if "partNumber" in path)
    assert size <= sum(parts) < 1.001 * size and parts[1] >= 5 * MIB

    line.log.clear()
    npar.convert(f"{bucket}/model", out, npar.Neuron(tp=2, xser=False))
    reads = [size for method, path, size in line.log if method == "GET" and "?" not in path]
    assert len(reads) < 40 and sum(reads) < 1.05 * size, reads
    assert npar.verify(large, out)

    line.log.clear()
    where = npar.Neuron(tp=4), npar.Rank(tp=1)
    shard = npar.load_shard(f"{bucket}/model", *where)
    assert sum(size for _, path, size in line.log if "?" not in path) < 1.1 * sum(
        x.nbytes for x in shard.values()
    )
    assert_same(shard, npar.load_shard(large, *where))


def test_an_upload_that_fails_is_not_readable_and_resumes(tiny_checkpoint, bucket, objects, line, out):
    model, parts = tiny_checkpoint(), npar.HuggingFace(max_file_size="12kB")
    npar.convert(model, out, parts)
    line.fault = down(max(name for name in snapshot(out) if "-of-" in name))
    with pytest.raises(npar.OutputError, match=r"out/model-.*the line is down"):
        npar.convert(model, f"{bucket}/out", parts, threads=1)
    assert "config.json" not in objects("out/")
    with pytest.raises(npar.CheckpointError, match="did not finish"):
        npar.inspect(f"{bucket}/out")
    line.fault = lambda *_: None
    assert npar.convert(model, f"{bucket}/out", parts, resume=True).resumed_files
    assert objects("out/") == snapshot(out)


def test_what_is_replaced_survives_until_the_replacement_is_whole(
    tiny_checkpoint, bucket, objects, line, out
):
    older, newer = tiny_checkpoint(seed=1), tiny_checkpoint()
    npar.convert(older, f"{bucket}/out", npar.HuggingFace(max_file_size="30kB"))
    before = objects("out/")
    with pytest.raises(npar.OutputError, match="already exists"):
        npar.convert(newer, f"{bucket}/out")
    line.fault = down("model.safetensors")
    with pytest.raises(npar.OutputError, match="the line is down"):
        npar.convert(newer, f"{bucket}/out", overwrite=True)
    assert objects("out/") == before
    line.fault = lambda *_: None
    npar.convert(newer, f"{bucket}/out", overwrite=True)
    assert objects("out/") == snapshot(newer)
    npar.convert(f"{bucket}/out", out)
    assert_same(load(out), load(newer))


def test_a_mistyped_bucket(cli, tiny_checkpoint, bucket):
    for source, target in (
        (tiny_checkpoint(), f"{bucket}-typo/out"),
        (f"{bucket}-typo/model", f"{bucket}/out"),
    ):
        result = cli("convert", source, target)
        assert result.status == 2 and "-typo" in result.err and "Traceback" not in result.err
