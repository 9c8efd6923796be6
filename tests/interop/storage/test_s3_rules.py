"""Rules of S3 that moto does not enforce, checked on the requests that go to it."""

import attrs
import numpy as np
import pytest
from botocore.exceptions import ClientError
from s3fs import S3FileSystem
from s3fs.errors import translate_boto_error

import checkpoint
from checkpoint import Checkpoint
from checkpoint.storage import s3_upload, storage_for, uploads
from trackable import SaveSpec, Trackable

MIB, GIB = 1 << 20, 1 << 30
WEIGHT = np.arange(3_000_000, dtype=np.float32)  # Two parts.


@pytest.fixture
def calls(monkeypatch):
    """The name and the arguments of each request that we make ourselves."""
    seen, real = [], S3FileSystem.call_s3

    def noting(self, method, *lists, **arguments):
        seen.append((method, arguments))
        answer = real(self, method, *lists, **arguments)
        # S3 returns a part's checksums, of which moto knows only some.
        receipt = answer.get("CopyPartResult", answer) if "part" in method.split("_") else {}
        for name in "ChecksumCRC32", "ChecksumSHA256":
            receipt.setdefault(name, "AAAAAA==")
        return answer

    monkeypatch.setattr(S3FileSystem, "call_s3", noting)
    return seen


def options_of(s3, **arguments):
    settings = s3.settings | {"s3_additional_kwargs": arguments}
    return attrs.evolve(s3.options, storage_options=settings)


def arguments_of(calls, *methods):
    return [arguments for method, arguments in calls if method in methods]


@pytest.mark.parametrize("size", [0, 83_900_000_000, 84_500_000_000, 5 << 40, 50_000 * GIB])
def test_parts_stay_within_the_limits_up_to_the_largest_object(size):
    part = uploads.part_size(8 * MIB, size)
    assert 5 * MIB <= part <= 5 * GIB and size <= 10_000 * part


def test_a_larger_file_is_refused_before_anything_is_sent(s3, calls):
    block = np.broadcast_to(np.uint8(0), (50_001 * GIB,))
    with pytest.raises(checkpoint.StorageError, match="one upload can have .* max_shard_size"):
        checkpoint.save_tensors("s3://bucket/huge/c", {"w": block}, options=options_of(s3))
    assert not arguments_of(calls, "create_multipart_upload")


def test_parts_grow_for_a_file_whose_size_was_not_known(s3, calls, monkeypatch):
    class Computed(Trackable):
        def _serialize_to_tensors(self):
            return {
                name: SaveSpec(lambda: WEIGHT[:1_000_000].copy()) for name in "abcdefghijklmnopq"
            }

    monkeypatch.setattr(uploads, "PLANNED_PARTS", 3)
    Checkpoint(c=Computed()).write("s3://bucket/growing/c", options_of(s3))
    parts = sorted(
        (a["PartNumber"], len(a["Body"]) // MIB) for a in arguments_of(calls, "upload_part")
    )
    assert [size for _, size in parts[:5]] == [8, 8, 8, 16, 16]
    found = checkpoint.load_variable("s3://bucket/growing/c", "c/.ATTRIBUTES/q", options=s3.options)
    assert np.array_equal(found, WEIGHT[:1_000_000])


@pytest.mark.parametrize("algorithm", [None, "CRC32", "SHA256"])
def test_uploads_and_copies_are_completed_with_the_chosen_checksum(
    algorithm, s3, calls, monkeypatch
):
    monkeypatch.setattr(s3_upload, "_COPY_PART_SIZE", 6 * MIB)
    options = options_of(s3, **({"ChecksumAlgorithm": algorithm} if algorithm else {}))
    prefix = f"s3://bucket/sums/{algorithm}"
    for step in 0, 1:
        checkpoint.save_tensors(prefix, {"w": WEIGHT + step}, options=options)
    assert np.array_equal(checkpoint.load_variable(prefix, "w", options=options), WEIGHT + 1)
    lists = [
        a["MultipartUpload"]["Parts"] for a in arguments_of(calls, "complete_multipart_upload")
    ]
    wanted = {"PartNumber", "ETag", *([f"Checksum{algorithm}"] if algorithm else [])}
    assert len(lists) == 3 and all(part.keys() == wanted for parts in lists for part in parts)


@pytest.mark.parametrize("part_size", [6 * MIB, GIB])
def test_a_copy_sends_the_customers_key_for_its_source(part_size, s3, calls, monkeypatch):
    monkeypatch.setattr(s3_upload, "_COPY_PART_SIZE", part_size)
    options = options_of(s3, SSECustomerAlgorithm="AES256", SSECustomerKey="k" * 32)
    for step in 0, 1:
        checkpoint.save_tensors(
            f"s3://bucket/key/{part_size}", {"w": WEIGHT + step}, options=options
        )
    copies = arguments_of(calls, "copy_object", "upload_part_copy")
    keys = [(a["CopySourceSSECustomerAlgorithm"], a["CopySourceSSECustomerKey"]) for a in copies]
    assert keys == [("AES256", "k" * 32)] * (1 if part_size == GIB else 2)


def test_a_copy_of_terabytes_has_few_enough_parts(s3):
    class Terabytes:
        s3_additional_kwargs, split_path = {}, staticmethod(s3.fs.split_path)

        def info(self, _):
            return {"size": 5 << 40}

        def call_s3(self, method, CopySourceRange="", **_):
            spans.extend(
                [list(map(int, CopySourceRange[6:].split("-")))] if CopySourceRange else []
            )
            return {"UploadId": "1", "ETag": "x"}

    spans = []
    s3_upload.copy_within_s3(Terabytes(), "bucket/a", "bucket/b", 10)
    starts, ends = zip(*sorted(spans), strict=True)
    assert [*starts, 5 << 40] == [0, *(end + 1 for end in ends)] and len(spans) <= 10_000


@pytest.mark.parametrize("store", ["s3", "gs"])
def test_a_store_that_cannot_copy_gets_an_upload(store, request, monkeypatch):
    def cannot(*_, **__):
        refused.append(True)
        raise NotImplementedError("zonal buckets cannot rewrite objects")

    def without_copies(self, method, *lists, real=S3FileSystem.call_s3, **arguments):
        if method != "copy_object":
            return real(self, method, *lists, **arguments)
        refused.append(True)
        raise translate_boto_error(ClientError({"Error": {"Code": "NotImplemented"}}, method))

    server, refused = request.getfixturevalue(store), []
    options = attrs.evolve(server.options, incremental=True)
    if store == "gs":
        monkeypatch.setattr(storage_for("gs://", options).fs, "cp_file", cannot)
    else:
        monkeypatch.setattr(S3FileSystem, "call_s3", without_copies)
    root, prefix = Checkpoint(base=WEIGHT[:9000], step=0), f"{store}://bucket/no-copies/c"
    for root.step in range(3):
        root.write(prefix, options)
    assert refused and checkpoint.load(prefix, options=options)["step"] == 2


@pytest.mark.parametrize(
    ("event", "error", "message"),
    [
        ("replaced", OSError, "replaced while it was being copied"),
        ("deleted", FileNotFoundError, "Not Found"),
        ("interrupted", KeyboardInterrupt, "stop"),
    ],
)
def test_a_copy_that_is_disturbed_leaves_nothing(event, error, message, s3, monkeypatch):
    def disturbed(upload, *given, real=s3_upload._Multipart.send, **arguments):
        if upload.parts:
            upload.wait_for(0)
            if event == "interrupted":
                raise KeyboardInterrupt("stop")
            fs.pipe_file(source, b"b" * 7 * MIB) if event == "replaced" else fs.rm_file(source)
        real(upload, *given, **arguments)

    source, target = f"bucket/{event}/source", f"bucket/{event}/target"
    (fs := storage_for(f"s3://{source}", s3.options).fs).pipe_file(source, b"a" * 7 * MIB)
    monkeypatch.setattr(s3_upload, "_COPY_PART_SIZE", 6 * MIB)
    monkeypatch.setattr(s3_upload._Multipart, "send", disturbed)
    with pytest.raises(error, match=message):
        s3_upload.copy_within_s3(fs, source, target, 1)
    unfinished = fs.call_s3("list_multipart_uploads", Bucket="bucket", Prefix=event)
    assert not fs.exists(target) and not unfinished.get("Uploads")
