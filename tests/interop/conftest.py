import gc
import os

import pytest

from tests.interop import servers

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# gcsfs must not ask a metadata server where it runs, or the emulator for gRPC.
os.environ.update(
    GCSFS_NO_TELEMETRY="true", NO_GCE_CHECK="true", GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false"
)
# The tests' models are tiny, so spinning threads and optimised kernels cost more than they save.
os.environ.update(OMP_NUM_THREADS="1", JAX_DISABLE_MOST_OPTIMIZATIONS="1")


def pytest_collection_finish():
    # The peers are imported by now, and each full collection would walk all their objects again.
    gc.freeze()


def _server_fixture(kind):
    @pytest.fixture(scope="session")
    def server(tmp_path_factory):
        with kind(tmp_path_factory.mktemp(kind.__name__)).running() as running:
            yield running

    return server


s3 = _server_fixture(servers.Moto)
web = _server_fixture(servers.Web)
seaweed = _server_fixture(servers.SeaweedFS)
gs = _server_fixture(servers.CloudStorageEmulator)

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def minilm():
    """The pretrained model, a freshly initialised one, and a function that runs either."""
    import transformers

    pretrained = transformers.AutoModel.from_pretrained(MINILM)
    for parameter in pretrained.parameters():  # Mapped from the file they are unaligned, and
        parameter.data = parameter.data.clone()  # the matrix kernels then round differently.
    fresh = transformers.AutoModel.from_config(pretrained.config).eval()
    inputs = transformers.AutoTokenizer.from_pretrained(MINILM)(
        "A save is never lost.", return_tensors="pt"
    )
    return pretrained, fresh, lambda model: model(**inputs).pooler_output.detach().numpy()
