"""Pretrained models from the Hugging Face hub."""

import pytest


def fetch(name):
    """Skips the test if there is no network. Returns a function that loads a part of the model."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        if not isinstance(hub.try_to_load_from_cache(name, "model.safetensors"), str):
            # One short try comes first, since a download with no network retries for minutes.
            hub.get_session().head(hub.hf_hub_url(name, "config.json"), timeout=3)
            hub.snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except Exception as error:  # The HTTP library, and so its exceptions, differ between releases.
        pytest.skip(f"{name} can't be fetched: {type(error).__name__}")
    return lambda auto, **options: auto.from_pretrained(name, local_files_only=True, **options)
