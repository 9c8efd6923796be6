"""Names as they appear in messages."""

import numpy as np
import pytest

import checkpoint
from checkpoint.errors import warn
from checkpoint.support.phrases import redacted, some_of


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("ftp://me:s3@cret@host:21/a@b", "ftp://me:***@host:21/a@b"),
        (
            "https://h/a?X-Amz-Signature=0f&sig=a%2F&v=1",
            "https://h/a?X-Amz-Signature=***&sig=***&v=1",
        ),
        *((url, url) for url in ["hf://me/model@v1/a", "az://box@account/a", "http://h:80/a@b"]),
    ],
)
def test_only_the_secrets_of_a_url_are_hidden(url, shown):
    assert redacted(f"cannot read {url}: no") == f"cannot read {shown}: no"


def test_no_error_or_warning_has_a_password():
    url = "nosuchscheme://me:secret@host/run"
    with pytest.raises(checkpoint.UsageError, match=r"me:\*\*\*@host") as raised:
        checkpoint.load(url)
    with pytest.warns(checkpoint.CheckpointWarning) as warned:
        warn(url)
    long = some_of([f"ftp://me:{'secret' * 30}@host/run"])
    assert "secret" not in f"{raised.value} {raised.value!r} {warned[0].message} {long}"


def test_a_key_with_too_many_digits_for_a_name(tmp_path):
    key = 10**5000
    checkpoint.save({key: 1, "inner": {-key: 2}, "w": np.ones(1)}, tmp_path / "a")
    loaded = checkpoint.load(tmp_path / "a")
    assert loaded[key] == 1 and loaded["inner"] == {-key: 2}
    with pytest.raises(checkpoint.UnsavableError, match="not <int of too many digits>"):
        checkpoint.Checkpoint(d={key: np.ones(1)}).write(tmp_path / "b")
