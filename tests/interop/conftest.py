import os

import pytest

os.environ["GLOO_SOCKET_IFNAME"] = "lo"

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
