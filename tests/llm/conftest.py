import functools

import pytest

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="session")
def pretrained():
    """Loads a real model or its tokenizer by name, once."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    from canter.llm.loading import load_model, load_tokenizer

    @functools.cache
    def load(name, tokenizer=False):
        try:
            hf_hub_download(name, "config.json")
        except LocalEntryNotFoundError:
            pytest.skip(f"needs {name}, and the Hugging Face hub cannot be reached")
        return load_tokenizer(name) if tokenizer else load_model(name)

    return load
